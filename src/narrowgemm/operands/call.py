"""`Call`: the arguments of one product, and the checks that they must pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import MethodType
from typing import Any, NamedTuple, assert_never

import torch
from torch import Tensor

from narrowgemm.enums import PRECISIONS, GroupAxis, GroupKind, Layout
from narrowgemm.errors import (
    require_memory,
    require_one_of,
    require_tensor,
    wrong_dtype,
    wrong_type,
)
from narrowgemm.formats.elements import PLAIN_DTYPES, WIDE_DTYPES
from narrowgemm.formats.format import as_format, block_sides
from narrowgemm.operands.epilogue import NO_EPILOGUE, Epilogue, Gated, reads_c
from narrowgemm.operands.groups import Groups, check_indices
from narrowgemm.operands.invariance import require_own_scales
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, require_parts, tensors_of

# Kernels count rows, columns and tiles in 32 bits, and address in 64.
LONGEST_AXIS = 2**30


class Call(NamedTuple):
    """The arguments of one product. Lists of operands make a list of these.

    Give every field but `a` and `b` by keyword: nothing may depend on their order.
    """

    a: Operand
    b: Operand
    groups: Groups | None = None
    gather: Tensor | None = None
    bias: Tensor | None = None
    epilogue: Epilogue = NO_EPILOGUE
    out_dtype: torch.dtype | None = None
    out: Operand | None = None
    precision: str = "high"
    backend: str | None = None
    batch_invariant: bool = False


# `Call(...)` at a third of the cost, since a call to a class first gathers its keywords in a dict.
# torch.compile cannot trace it.
new_call: Callable[..., Call] = MethodType(Call.__new__, Call)


_OUT = Call._fields.index("out")


def with_out(call: Call, out: Operand) -> Call:
    """`call._replace(out=out)`, at a quarter of the cost."""
    fields: list[Any] = [*call]
    fields[_OUT] = out
    return tuple.__new__(Call, fields)


class Result(NamedTuple):
    """What a call returns, before any `out_format`."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def as_epilogue(epilogue: Epilogue | None) -> Epilogue:
    if epilogue is not None and not isinstance(epilogue, Epilogue):
        raise wrong_type("epilogue", epilogue, "an Epilogue or None")
    return NO_EPILOGUE if epilogue is None else epilogue


def layout_of(call: Call) -> Layout:
    if call.groups is None:
        return Layout.dense
    if call.groups.kind == GroupKind.counts:
        return Layout.masked
    return Layout.m_grouped if call.groups.axis == GroupAxis.m else Layout.k_grouped


def c_of(call: Call) -> Tensor | None:
    """`c`, where it is read."""
    c = call.epilogue.c
    return c if isinstance(c, Tensor) and reads_c(call.epilogue) else None


def named_tensors(call: Call) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of a call, by its argument's name."""
    epilogue, groups = call.epilogue, call.groups
    named: list[tuple[str, Any]] = [("a", call.a), ("b", call.b), ("bias", call.bias)]
    if epilogue is not NO_EPILOGUE:
        named += [("alpha", epilogue.alpha), ("beta", epilogue.beta), ("c", c_of(call))]
    named += [("out_global_scale", epilogue.out_global_scale), ("gather", call.gather)]
    if isinstance(groups, Groups):
        named += [("groups", groups.values), ("groups", groups.total)]
    for name, value in [*named, ("out", call.out)]:
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, ScaledTensor):
            for part in tensors_of(value):
                yield name, part


def check(call: Call) -> Result:
    """Raises for any bad argument. It reads no values, and shapes may be symbolic."""
    check_operand("a", call.a)
    check_operand("b", call.b)
    require_one_of("precision", call.precision, PRECISIONS)
    if call.backend is not None and not isinstance(call.backend, str):
        raise wrong_type("backend", call.backend, "the name of a backend or a kernel")
    shape = _dense_shape(call) if call.groups is None else _grouped_shape(call, call.groups)
    if call.gather is not None and layout_of(call) != Layout.m_grouped:
        raise ValueError("gather is given; expected groups that divide the rows too")
    if call.a.shape[-1] != call.b.shape[-1]:
        raise ValueError(
            f"a has shape {tuple(call.a.shape)} and b has shape {tuple(call.b.shape)}; "
            "expected the same K on the last axis of both, as in F.linear"
        )
    if is_too_long((*shape, call.a.shape[-1])):
        raise ValueError(f"a and b give a {shape} product; expected no axis beyond {LONGEST_AXIS}")
    _check_addends(call, shape)
    if call.batch_invariant is not False:
        _check_invariance(call)
    if isinstance(call.epilogue.activation, Gated):
        if shape[-1] % 2:
            raise ValueError(f"b has {shape[-1]} rows; expected an even number, for gate and up")
        shape = (*shape[:-1], shape[-1] // 2)
    result = Result(shape, _result_dtype(call))
    if call.out is not None and tuple(call.out.shape) != shape:
        raise ValueError(f"out has shape {tuple(call.out.shape)}; expected {shape}")
    for name, tensor in named_tensors(call):
        if tensor.device != call.a.device:
            raise ValueError(f"{name} is on {tensor.device}; expected {call.a.device}, like a")
    return result


def is_too_long(sizes: Sequence[int]) -> bool:
    """Symbolic sizes pass, so as not to become guards. The operator checks the real ones."""
    if torch.compiler.is_compiling():
        return False
    return any(isinstance(size, int) and size > LONGEST_AXIS for size in sizes)


def check_operand(argument: str, operand: Operand) -> None:
    if isinstance(operand, ScaledTensor):
        require_parts(argument, operand)
    else:
        require_tensor(argument, operand, expected="a tensor or a ScaledTensor")
        if operand.dtype not in PLAIN_DTYPES:
            fault = wrong_dtype(argument, operand.dtype, PLAIN_DTYPES)
            raise TypeError(f"{fault}, or a ScaledTensor")
    if operand.ndim == 0:
        raise ValueError(f"{argument} is a scalar; expected K on its last axis")


def check_groups(groups: Groups) -> None:
    if not isinstance(groups, Groups):
        raise wrong_type("groups", groups, "a Groups, such as Groups.from_sizes(sizes)")
    require_memory("groups.values", groups.values)
    if groups.total is not None and isinstance(groups.total, Tensor):
        require_memory("groups.total", groups.total)


def check_wide(argument: str, value: object, *shapes: tuple[int, ...]) -> None:
    """A bf16, fp16 or fp32 tensor, of one of `shapes` if any are given."""
    tensor = require_tensor(argument, value, WIDE_DTYPES)
    if shapes and not any(tuple(tensor.shape) == shape for shape in shapes):
        listed = " or ".join(str(shape) for shape in shapes)
        raise ValueError(f"{argument} has shape {tuple(tensor.shape)}; expected {listed}")


def calls_of_lists(call: Call) -> list[Call]:
    """Takes a call whose operands are lists apart, into a dense call for each group."""
    epilogue, count = call.epilogue, len(_entries("a", call.a, None))
    if call.groups is not None or call.gather is not None:
        raise ValueError("groups or gather is given with lists of operands; expected neither")
    c = epilogue.c if reads_c(epilogue) else None
    lists = {"a": call.a, "b": call.b, "bias": call.bias, "c": c, "out": call.out}
    a, b, bias, addend, out = [_entries(name, value, count) for name, value in lists.items()]
    numbers = {name: getattr(epilogue, name) for name in ("alpha", "beta", "out_global_scale")}
    if c is None and not any(isinstance(value, Tensor) for value in numbers.values()):
        epilogues = [replace(epilogue, c=None)] * count
    else:
        each = {name: _per_group(name, value, count) for name, value in numbers.items()}
        epilogues = [
            replace(epilogue, c=addend[i], **{name: each[name][i] for name in numbers})
            for i in range(count)
        ]
    make_call = Call if torch.compiler.is_dynamo_compiling() else new_call
    return [
        make_call(
            a=a[i],
            b=b[i],
            bias=bias[i],
            epilogue=epilogues[i],
            out_dtype=call.out_dtype,
            out=out[i],
            precision=call.precision,
            backend=call.backend,
            batch_invariant=call.batch_invariant,
        )
        for i in range(count)
    ]


def check_list(calls: Sequence[Call]) -> list[Result]:
    results = []
    for i, call in enumerate(calls):
        try:
            results.append(check(call))
            _require_axes(call, 2, 2, "lists")
            if call.a.device != calls[0].a.device:
                raise ValueError(
                    f"a is on {call.a.device}; expected {calls[0].a.device}, like a[0]"
                )
        except (TypeError, ValueError) as error:
            raise type(error)(f"in group {i} of the lists, {error}") from None
    return results


def _entries(argument: str, value: Any, count: int | None) -> Sequence[Any]:
    if value is None and count is not None and argument != "b":
        return [None] * count
    if not isinstance(value, list | tuple):
        raise wrong_type(argument, value, "a list, as the other operands are")
    if count is not None and len(value) != count:
        raise ValueError(f"{argument} has {len(value)} entries; expected {count}, like a")
    return value


def _per_group(argument: str, value: Tensor | float | None, count: int) -> list[Any]:
    if not isinstance(value, Tensor):
        return [value] * count
    check_wide(argument, value, (), (1,), (count,))
    return list(value.expand(count).unbind())


def _require_axes(call: Call, a_axes: int, b_axes: int, what: str) -> None:
    for name, operand, axes in (("a", call.a, a_axes), ("b", call.b, b_axes)):
        if operand.ndim != axes:
            raise ValueError(
                f"{name} has shape {tuple(operand.shape)}; expected {axes}-D for {what}"
            )


def _dense_shape(call: Call) -> tuple[int, ...]:
    a, b = call.a, call.b
    if b.ndim not in (2, 3):
        raise ValueError(f"b has shape {tuple(b.shape)}; expected [N, K], or [L, N, K] for a batch")
    if b.ndim == 3 and (a.ndim != 3 or a.shape[0] != b.shape[0]):
        raise ValueError(
            f"a has shape {tuple(a.shape)}; expected [{b.shape[0]}, M, K], "
            f"since b is a batch of shape {tuple(b.shape)}"
        )
    return (*a.shape[:-1], b.shape[-2])


def _grouped_shape(call: Call, groups: Groups) -> tuple[int, ...]:
    check_groups(groups)
    a, b, count, layout = call.a, call.b, groups.values.shape[0], layout_of(call)
    assert layout != Layout.dense
    match layout:
        case Layout.k_grouped:
            _require_axes(call, 2, 2, "groups along K")
            return (count, a.shape[0], b.shape[0])
        case Layout.masked:
            _require_axes(call, 3, 3, "masked groups")
        case Layout.m_grouped:
            _require_axes(call, 2, 3, "groups along M")
        case _:
            assert_never(layout)
    for name, operand in (("a", a), ("b", b)):
        if operand.ndim == 3 and operand.shape[0] != count:
            raise ValueError(
                f"{name} has {operand.shape[0]} matrices; expected {count}, one for each of groups"
            )
    if call.gather is not None:
        check_indices("gather", call.gather)
        if a.shape[0] == 0 and call.gather.shape[0] > 0:
            raise ValueError("gather picks rows of a, which has none; expected an empty gather")
        return (call.gather.shape[0], b.shape[1])
    return (*a.shape[:-1], b.shape[1])


def _check_addends(call: Call, shape: tuple[int, ...]) -> None:
    epilogue = call.epilogue
    each: list[tuple[int, ...]] = []
    if call.groups is not None or call.b.ndim == 3:
        each.append((call.b.shape[0] if call.groups is None else call.groups.values.shape[0],))
    if call.bias is not None:
        check_wide("bias", call.bias, shape[-1:], *[count + shape[-1:] for count in each])
    if epilogue is NO_EPILOGUE:
        return
    if reads_c(epilogue):
        check_wide("c", epilogue.c, shape)
    for name, value in (("alpha", epilogue.alpha), ("beta", epilogue.beta)):
        if isinstance(value, Tensor):
            check_wide(name, value, (), (1,), *each)
    given = epilogue.out_global_scale
    if given is not None and not isinstance(given, int | float):
        check_wide("out_global_scale", given, (), (1,), *each, shape[:-2], shape[:-1])


def _check_invariance(call: Call) -> None:
    if call.batch_invariant is not True:
        raise wrong_type("batch_invariant", call.batch_invariant, "a bool")
    if layout_of(call) == Layout.k_grouped:
        raise ValueError(
            "groups divide K, so the product sums over tokens and cannot be batch-invariant; "
            "expected groups of rows"
        )
    if isinstance(call.a, ScaledTensor) and block_sides(call.a.format)[0] > 1:
        require_own_scales("a", call.a.format)
    if (format := call.epilogue.out_format) is not None:
        is_static = call.epilogue.out_global_scale is not None
        remedy = "a calibrated out_global_scale"
        require_own_scales("out_format", as_format(format), remedy, is_static)


def _result_dtype(call: Call) -> torch.dtype:
    out, dtype = call.out, call.out_dtype
    if call.epilogue.out_format is not None:
        if out is not None or dtype is not None:
            raise ValueError("out or out_dtype is given with out_format; expected out_format alone")
        return torch.float32
    if out is not None:
        out = require_tensor("out", out)
        if dtype is not None and dtype != out.dtype:
            raise ValueError(
                f"out_dtype is {dtype}; expected None or {out.dtype}, the dtype of out"
            )
        dtype = out.dtype
    if dtype is None:
        plain = [
            x.dtype for x in (call.a, call.b) if isinstance(x, Tensor) and x.dtype in WIDE_DTYPES
        ]
        return plain[0] if plain else torch.bfloat16
    if dtype not in PLAIN_DTYPES:
        raise wrong_dtype("out_dtype" if out is None else "out", dtype, PLAIN_DTYPES)
    return dtype
