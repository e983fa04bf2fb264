"""The host's side of product.py: its config, and its arguments."""

import math
import struct
from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from narrowgemm.enums import Layout, Scaling
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.format import NVFP4
from narrowgemm.formats.rules import as_rule, output_rule
from narrowgemm.kernels.addresses import (
    Slots,
    addresses_of,
    number_of,
    tensor_getter,
    total_of,
    upload_table,
    views_of,
)
from narrowgemm.kernels.tiling import Dot, Tiling
from narrowgemm.kernels.triton.arguments import (
    Encoding,
    OperandViews,
    RuleConfig,
    Strided,
    launching_on,
    strided,
)
from narrowgemm.kernels.triton.epilogue import EpilogueScalars, EpilogueViews
from narrowgemm.kernels.triton.product import (
    LIST_SLOTS,
    ProductConfig,
    list_kernel,
    product_kernel,
)
from narrowgemm.kernels.triton.scheduler import GroupViews
from narrowgemm.operands.call import Call
from narrowgemm.operands.epilogue import Gated
from narrowgemm.problem import OperandSpec, Problem, View

_UNGATED = Gated()
_LIST_SLOT_COUNT = len(LIST_SLOTS.value)


def prepare(problem: Problem, tiling: Tiling) -> Callable[[Call], None]:
    launch, slots_of = _launcher(problem, tiling), _slot_getter(problem, views_of(problem))
    return lambda call: launch(call, slots_of(call), None)


def run_epilogue_alone(
    problem: Problem,
    tiling: Tiling,
    call: Call,
    accumulated: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
) -> None:
    """Runs the epilogue on another kernel's fp32 product.

    `problem` describes `a_scale` and `b_scale` as its operands' global scales.
    """
    unscaled = problem._replace(a=OperandSpec(problem.a.data), b=OperandSpec(problem.b.data))
    slots = _slot_getter(unscaled, views_of(unscaled))(call._replace(a=None, b=None))  # type: ignore[arg-type]
    slots = slots._replace(a_global_scale=strided(a_scale), b_global_scale=strided(b_scale))
    _launcher(problem, tiling)(call, slots, strided(accumulated))


def prepare_list(
    problems: Sequence[Problem], tiling: Tiling, device: torch.device
) -> Callable[[Sequence[Call]], None]:
    views = [views_of(problem) for problem in problems]
    alignments = tuple(_shared_alignment(slot) for slot in zip(*views, strict=True))
    config, options = _config(problems, tiling, alignments[:_LIST_SLOT_COUNT]), _options(tiling)
    launch = list_kernel[(max(_tile_count(problem, tiling) for problem in problems), len(problems))]
    # Strides come from the table. Zeros here keep Triton from specialising the kernel on them.
    dtypes = Slots(*[view and view._replace(row_stride=0, column_stride=0) for view in views[0]])
    slots_of = _slot_getter(problems[0], dtypes)

    def run(calls: Sequence[Call]) -> None:
        entries = [_table_entry(*each) for each in zip(calls, problems, views, strict=True)]
        table = upload_table(entries, device).view(torch.int64)
        tensors, scalars = _tensor_arguments(slots_of(calls[0])), _scalars(calls[0])
        with launching_on(device):
            launch(**tensors, scalars=scalars, table=table, CONFIG=config, **options)

    return run


def _launcher(
    problem: Problem, tiling: Tiling
) -> Callable[[Call, Slots[Strided], Strided | None], None]:
    kernel = product_kernel[(_tile_count(problem, tiling),)]
    fixed = {
        "count": problem.matrices,
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "a_height": problem.a_rows,
        "CONFIG": _config([problem], tiling, list_alignments=()),
        **_options(tiling),
    }

    def launch(call: Call, slots: Slots[Strided], accumulated: Strided | None) -> None:
        with launching_on(call.b.device):
            kernel(
                **_tensor_arguments(slots),
                groups=GroupViews(slots.group_values, slots.group_total),
                gather=slots.gather,
                accumulated=accumulated,
                scalars=_scalars(call),
                total=total_of(call, problem),
                **fixed,
            )

    return launch


def _config(
    problems: Sequence[Problem], tiling: Tiling, list_alignments: tuple[int, ...]
) -> ProductConfig:
    """One config for all of `problems`, which differ only in sizes, strides and alignment."""
    problem = problems[0]
    out_format = problem.out.format or NVFP4
    out_rule = as_rule(output_rule(out_format), out_format)
    scales_each_k_block = Scaling.per_k_block in (problem.a.scaling, problem.b.scaling)
    has_segments = problem.layout in (Layout.m_grouped, Layout.k_grouped)
    a = _least_aligned([each.a for each in problems])
    if problem.batch_invariant:  # Triton orders K by the width of the loads, so keep to one width
        a = a._replace(data=a.data._replace(alignment=1))
    return ProductConfig(
        a=Encoding.of(a, tiling.native_fp8),
        b=Encoding.of(_least_aligned([each.b for each in problems]), tiling.native_fp8),
        out=Encoding.of(problem.out),
        out_rule=RuleConfig.of(out_rule, out_format, torch.float32),
        layout=problem.layout,
        group_kind=problem.groups.kind if problem.groups else "none",
        segments=triton.next_power_of_2(problem.matrices + 2) if has_segments else 1,
        activation=problem.activation or "none",
        gate_layout=problem.gate.layout if problem.gate else "none",
        block_m=tiling.block_m,
        block_n=tiling.block_n,
        block_k=tiling.block_k,
        stages=tiling.stages,
        even_k=all(each.k % tiling.block_k == 0 for each in problems),
        dot=tiling.dot,
        promotes=scales_each_k_block or tiling.dot in (Dot.fp8, Dot.tf32),
        scales_each_k_block=scales_each_k_block,
        lifts=tiling.dot in (Dot.bf16, Dot.tf32, Dot.fma),  # those with fp32's range
        batch_invariant=problem.batch_invariant,
        list_alignments=list_alignments,
    )


def _tile_count(problem: Problem, tiling: Tiling) -> int:
    return problem.m_tiles(tiling.block_m) * ceil_div(problem.n, tiling.block_n)


def _options(tiling: Tiling) -> dict[str, int | bool]:
    return {"num_warps": tiling.warps, "num_stages": tiling.stages, "enable_fp_fusion": False}


def _slot_getter(problem: Problem, views: Slots[View]) -> Callable[[Call], Slots[Strided]]:
    """Pairs each of a call's tensors with the strides in `views`."""
    tensors_of = tensor_getter(problem)

    def slots_of(call: Call) -> Slots[Strided]:
        tensors = iter(tensors_of(call))
        return Slots._make([view and strided(next(tensors), view) for view in views])

    return slots_of


def _tensor_arguments(slots: Slots[Strided]) -> dict[str, OperandViews | EpilogueViews]:
    return {
        "a": OperandViews(slots.a_data, slots.a_scale, slots.a_global_scale),
        "b": OperandViews(slots.b_data, slots.b_scale, slots.b_global_scale),
        "out": OperandViews(slots.out_data, slots.out_scale, slots.out_global_scale),
        "epilogue": EpilogueViews(slots.bias, slots.c, slots.alpha, slots.beta),
    }


def _scalars(call: Call) -> EpilogueScalars:
    epilogue = call.epilogue
    gate = epilogue.activation if isinstance(epilogue.activation, Gated) else _UNGATED
    return EpilogueScalars(
        alpha=number_of(epilogue.alpha),
        beta=number_of(epilogue.beta),
        gate_slope=float(gate.alpha),
        gate_limit=math.inf if gate.limit is None else float(gate.limit),
        up_offset=float(gate.up_offset),
    )


def _shared_alignment(views: Sequence[View | None]) -> int:
    return min(view.alignment if view and view.column_stride == 1 else 0 for view in views)


def _least_aligned(specs: Sequence[OperandSpec]) -> OperandSpec:
    return min(specs, key=lambda spec: _shared_alignment([spec.data]))


def _table_entry(call: Call, problem: Problem, views: Slots[View]) -> bytes:
    words = []
    for base, view in zip(addresses_of(call), views[:_LIST_SLOT_COUNT], strict=False):
        words += [base, view.row_stride, view.column_stride] if view else [0, 0, 0]
    return struct.pack(f"<{len(words) + 3}q", *words, problem.m, problem.n, problem.k)
