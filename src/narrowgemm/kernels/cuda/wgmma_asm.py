"""Writes out `wgmma_step` of ptx.cuh, since inline assembly cannot loop over its operands.

source/sample_wgmma_asm.cuh is an example. `types` is PTX's for the two operands, as in "bf16.bf16".
The assembly's operands are the width / 2 accumulators, `accumulate`, and then the inputs.
"""

import functools


@functools.cache
def from_registers(width: int, types: str) -> str:
    """The form whose 64-row operand is in registers."""
    fragments = [f'"r"(fragments[{i}][{j}])' for i in range(4) for j in range(4)]
    descriptors = [f'"l"(descriptor + {i} * stride)' for i in range(4)]
    first = width // 2 + 1
    operands = [f"{_vector(first + 4 * i, 4)}, %{first + 16 + i}" for i in range(4)]
    parameters = "const u32 (&fragments)[4][4], u64 descriptor, u32 stride"
    return _definition(width, types, parameters, operands, fragments + descriptors)


@functools.cache
def from_shared_memory(width: int, types: str) -> str:
    """The form with both operands in shared memory. Each instruction is 32 bytes further on."""
    sides = ("descriptor_64", "descriptor")
    descriptors = [f'"l"({side} + {i * 32 // 16})' for i in range(4) for side in sides]
    first = width // 2 + 1
    operands = [f"%{first + 2 * i}, %{first + 2 * i + 1}" for i in range(4)]
    return _definition(width, types, "u64 descriptor_64, u64 descriptor", operands, descriptors)


def _vector(first: int, length: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(length)) + "}"


def _definition(
    width: int, types: str, parameters: str, operands: list[str], inputs: list[str]
) -> str:
    """`operands` are those of each of the four instructions, and `inputs` their constraints."""
    # The immediates say that no operand is negated, and for 16 bits that none is transposed.
    k, immediates = (16, "1, 1, 0") if "16" in types else (32, "1, 1")
    name = f"wgmma.mma_async.sync.aligned.m64n{width}k{k}.f32.{types}"
    lines = [f"{{.reg .pred p; setp.ne.u32 p, %{width // 2}, 0;"]
    for i, each in enumerate(operands):
        lines += [f"{name} ", f"{_vector(0, width // 2)}, {each}, {1 if i else 'p'}, {immediates};"]
    text = "\n".join(f'      "{line}"' for line in [*lines, "}"])
    outputs = ", ".join(f'"+f"(acc[{i}])' for i in range(width // 2))
    return (
        f"template <>\nDEVICE void wgmma_step<{width}>(float* acc, bool accumulate, {parameters})"
        f" {{\n  asm volatile(\n{text}\n      : {outputs}\n"
        f'      : "r"(u32(accumulate)), {", ".join(inputs)});\n}}\n'
    )
