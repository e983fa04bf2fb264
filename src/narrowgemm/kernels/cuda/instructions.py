"""Writes out `wgmma_four` of hopper.cuh, since inline assembly has no loops over its operands."""


def from_registers(width: int, types: str) -> str:
    rows = [f'"r"(rows[{i // 4}][{i % 4}])' for i in range(16)]
    columns = [f'"l"(columns + {i} * step)' for i in range(4)]
    first = width // 2 + 1
    operands = [f"{_listed(first + 4 * i, 4)}, %{first + 16 + i}" for i in range(4)]
    parameters = "const u32 (&rows)[4][4], u64 columns, u32 step"
    return _definition(width, types, parameters, operands, rows + columns)


def from_shared_memory(width: int, types: str) -> str:
    inputs = [f'"l"({side} + {2 * i})' for i in range(4) for side in ("rows", "columns")]
    first = width // 2 + 1
    operands = [f"%{first + 2 * i}, %{first + 2 * i + 1}" for i in range(4)]
    return _definition(width, types, "u64 rows, u64 columns", operands, inputs)


def _listed(first: int, length: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(length)) + "}"


def _definition(
    width: int, types: str, parameters: str, operands: list[str], inputs: list[str]
) -> str:
    # The signs of both operands, and for 16 bits their orientation.
    depth, options = (16, "1, 1, 0") if "16" in types else (32, "1, 1")
    name = f"wgmma.mma_async.sync.aligned.m64n{width}k{depth}.f32.{types} {_listed(0, width // 2)}"
    text = "".join(
        f"{name}, {each}, {'1' if i else 'adds'}, {options};" for i, each in enumerate(operands)
    )
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(width // 2))
    return (
        f"template <> DEVICE void wgmma_four<{width}>(float* sums, bool adds, {parameters}) {{\n"
        f'asm volatile("{{.reg .pred adds; setp.ne.u32 adds, %{width // 2}, 0; {text}}}"'
        f' : {outputs} : "r"(u32(adds)), {", ".join(inputs)});\n}}\n'
    )
