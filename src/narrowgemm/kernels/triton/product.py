"""The product kernel: any two operands, dense or grouped, and how it is launched."""

import math
import struct
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.enums import Layout, Scaling
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.format import NVFP4
from narrowgemm.formats.rules import as_rule, output_rule
from narrowgemm.kernels.addresses import (
    addresses_of,
    number_of,
    tensors_in_order,
    total_of,
    upload_table,
    views_of,
)
from narrowgemm.kernels.tiling import Tiling
from narrowgemm.kernels.triton.arguments import (
    Constants,
    Encoding,
    Parts,
    ScaleRule,
    Strided,
    launching_on,
    strided,
)
from narrowgemm.kernels.triton.block_scaled import multiply_scaled
from narrowgemm.kernels.triton.epilogue import Addends, Numbers, finish, weight_rows
from narrowgemm.kernels.triton.lifting import epilogue_scale, scale_sums
from narrowgemm.kernels.triton.mainloop import Side, multiply
from narrowgemm.kernels.triton.scheduler import Edges, Work, find_work
from narrowgemm.kernels.triton.tiles import address
from narrowgemm.operands.call import Call
from narrowgemm.operands.epilogue import Gated
from narrowgemm.problem import OperandSpec, Problem, View

# A list's entry: an address and two strides for each view up to beta, then m, n and k.
_LIST_VIEWS = 13
SIZES_AT, ENTRY_WORDS = tl.constexpr(3 * _LIST_VIEWS), tl.constexpr(3 * _LIST_VIEWS + 3)
_UNGATED = Gated()


class Plan(Constants):
    a: Encoding
    b: Encoding
    out: Encoding
    out_rule: ScaleRule
    layout: str
    edges: str
    segments: int
    activation: str
    gating: str
    block_m: int
    block_n: int
    block_k: int
    stages: int
    whole_k: bool
    dot: str
    promotes: bool
    stepped: bool  # whether each step along K takes its scales
    lifts: bool
    # For each view of a list, what all its groups are aligned to; 0 where columns are apart.
    list_alignments: tuple[int, ...]


@triton.jit
def _run_tile(
    a: Parts,
    b: Parts,
    out: Parts,
    addends: Addends,
    numbers: Numbers,
    gather: Strided,
    sums: Strided,
    work: Work,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_height: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    a_rows = tl.minimum(work.row + tl.arange(0, PLAN.block_m), m - 1).to(tl.int64)[:, None]
    b_rows = weight_rows(work, n, PLAN)[:, None]
    if gather is not None:
        wanted = tl.load(gather.base + a_rows).to(tl.int64)
        a_rows = tl.minimum(tl.maximum(wanted, 0), a_height - 1)
    tokens = Side(a, a_rows, epilogue_scale(a, work.group, a_rows, PLAN.a))
    weights = Side(b, b_rows, epilogue_scale(b, work.group, b_rows, PLAN.b))
    if sums is not None:
        product = tl.load(address(sums, work.group, a_rows, tl.trans(b_rows)))
    else:
        k_end = tl.where(work.row < work.live_end, work.k_end, 0)
        live = Work(
            work.group, work.row, work.end, work.live_end, work.column_tile, work.k_begin, k_end
        )
        if PLAN.dot == "scaled" or PLAN.dot == "scaled8":
            product = multiply_scaled(tokens, weights, live, k, PLAN)
        else:
            product = multiply(tokens, weights, live, k, PLAN)
    if not PLAN.stepped:
        product, factor = scale_sums(product, tokens.outer, tl.trans(weights.outer), PLAN)
        product *= factor
    product = tl.where(work.k_begin < work.k_end, product, 0.0)  # even under a NaN scale
    if gather is not None:
        product = tl.where(wanted == a_rows, product, 0.0)
    finish(product, out, addends, numbers, work, m, n, PLAN)


@triton.jit(do_not_specialize=["total_number", "count", "m", "a_height"])
def product_kernel(
    a: Parts,
    b: Parts,
    out: Parts,
    addends: Addends,
    edges: Edges,
    gather: Strided,
    sums: Strided,
    numbers: Numbers,
    total_number: tl.tensor,
    count: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_height: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """Given `sums`, it only finishes them."""
    work = find_work(edges, total_number, count, m, n, k, PLAN)
    if work.row < work.end:
        _run_tile(a, b, out, addends, numbers, gather, sums, work, m, n, k, a_height, PLAN)


@triton.jit
def _relocated(view: Strided, entry: tl.tensor, SLOT: tl.constexpr, PLAN: tl.constexpr) -> Strided:
    """A view of the same type, from this group's entry in the table; or implicitly, None."""
    if view is not None:
        alignment: tl.constexpr = PLAN.list_alignments[SLOT]
        base = tl.load(entry + 3 * SLOT).to(view.base.dtype)
        row_stride, column_stride = tl.load(entry + 3 * SLOT + 1), tl.load(entry + 3 * SLOT + 2)
        if alignment > 0:
            item_bytes: tl.constexpr = view.base.dtype.element_ty.primitive_bitwidth // 8
            base, column_stride = tl.multiple_of(base, alignment), 1
            row_stride = tl.multiple_of(row_stride, alignment // item_bytes)
        return Strided(base, 0, row_stride, column_stride)


@triton.jit
def list_kernel(
    a: Parts,
    b: Parts,
    out: Parts,
    addends: Addends,
    numbers: Numbers,
    table: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """Each row of the grid is a dense product of its own. The views give only their types."""
    entry = table + tl.program_id(1) * ENTRY_WORDS
    m = tl.load(entry + SIZES_AT).to(tl.int32)
    n = tl.load(entry + SIZES_AT + 1).to(tl.int32)
    k = tl.load(entry + SIZES_AT + 2).to(tl.int32)
    work = find_work(None, 0, 1, m, n, k, PLAN)
    if work.row < work.end:
        _run_tile(
            Parts(
                _relocated(a.data, entry, 0, PLAN),
                _relocated(a.scale, entry, 1, PLAN),
                _relocated(a.global_scale, entry, 2, PLAN),
            ),
            Parts(
                _relocated(b.data, entry, 3, PLAN),
                _relocated(b.scale, entry, 4, PLAN),
                _relocated(b.global_scale, entry, 5, PLAN),
            ),
            Parts(
                _relocated(out.data, entry, 6, PLAN),
                _relocated(out.scale, entry, 7, PLAN),
                _relocated(out.global_scale, entry, 8, PLAN),
            ),
            Addends(
                _relocated(addends.bias, entry, 9, PLAN),
                _relocated(addends.c, entry, 10, PLAN),
                _relocated(addends.alphas, entry, 11, PLAN),
                _relocated(addends.betas, entry, 12, PLAN),
            ),
            numbers,
            None,
            None,
            work,
            m,
            n,
            k,
            m,
            PLAN,
        )


def prepare(problem: Problem, tiling: Tiling) -> Callable[[Call], None]:
    plan, views = _plan([problem], tiling, ()), views_of(problem)
    return lambda call: _launch(problem, tiling, plan, call, _strided_views(call, views), None)


def finish_sums(
    problem: Problem,
    tiling: Tiling,
    call: Call,
    sums: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
) -> None:
    """Runs the epilogue alone. The operands of `problem` are nothing but these global scales."""
    given = _strided_views(call._replace(a=sums, b=sums), views_of(problem))
    given[:6] = None, None, strided(a_scale), None, None, strided(b_scale)
    _launch(problem, tiling, _plan([problem], tiling, ()), call, given, strided(sums))


def _launch(
    problem: Problem,
    tiling: Tiling,
    plan: Plan,
    call: Call,
    given: Sequence[Strided | None],
    sums: Strided | None,
) -> None:
    with launching_on(call.b.device):
        product_kernel[(_tile_count(problem, tiling),)](
            *_operands(given),
            Edges(*given[13:15]),
            given[15],
            sums,
            _numbers(call),
            total_of(call, problem),
            problem.matrices,
            problem.m,
            problem.n,
            problem.k,
            problem.a_rows,
            plan,
            **_options(tiling),
        )


def prepare_list(
    problems: Sequence[Problem], tiling: Tiling, device: torch.device
) -> Callable[[Sequence[Call]], None]:
    views = [views_of(problem)[:_LIST_VIEWS] for problem in problems]
    plan = _plan(
        problems, tiling, tuple(_shared_alignment(slot) for slot in zip(*views, strict=True))
    )
    launch = list_kernel[(max(_tile_count(problem, tiling) for problem in problems), len(problems))]

    def run(calls: Sequence[Call]) -> None:
        entries = [_entry(*each) for each in zip(calls, problems, views, strict=True)]
        table = upload_table(entries, device).view(torch.int64)
        types = [view and view._replace(row_stride=0, column_stride=0) for view in views[0]]
        given = _strided_views(calls[0], types)
        with launching_on(device):
            launch(*_operands(given), _numbers(calls[0]), table, plan, **_options(tiling))

    return run


def _plan(problems: Sequence[Problem], tiling: Tiling, list_alignments: tuple[int, ...]) -> Plan:
    problem = problems[0]
    out_format = problem.out.format or NVFP4
    stepped = Scaling.per_k_block in (problem.a.scaling, problem.b.scaling)
    ragged = problem.layout in (Layout.m_grouped, Layout.k_grouped)
    return Plan(
        a=Encoding.of(_least_aligned([each.a for each in problems]), tiling.native_fp8),
        b=Encoding.of(_least_aligned([each.b for each in problems]), tiling.native_fp8),
        out=Encoding.of(problem.out),
        out_rule=ScaleRule.of(
            as_rule(output_rule(out_format), out_format), out_format, torch.float32
        ),
        layout=problem.layout,
        edges=problem.groups.kind if problem.groups else "none",
        segments=triton.next_power_of_2(problem.matrices + 2) if ragged else 1,
        activation=problem.activation or "none",
        gating=problem.gate.layout if problem.gate else "none",
        block_m=tiling.block_m,
        block_n=tiling.block_n,
        block_k=tiling.block_k,
        stages=tiling.stages,
        whole_k=all(each.k % tiling.block_k == 0 for each in problems),
        dot=tiling.dot,
        promotes=stepped or tiling.dot in ("fp8", "tf32"),
        stepped=stepped,
        lifts=tiling.dot in ("bf16", "tf32", "ieee"),
        list_alignments=list_alignments,
    )


def _tile_count(problem: Problem, tiling: Tiling) -> int:
    return problem.m_tiles(tiling.block_m) * ceil_div(problem.n, tiling.block_n)


def _options(tiling: Tiling) -> dict[str, int | bool]:
    return {"num_warps": tiling.warps, "num_stages": tiling.stages, "enable_fp_fusion": False}


def _strided_views(call: Call, views: Sequence[View | None]) -> list[Strided | None]:
    return [strided(*pair) for pair in zip(tensors_in_order(call), views, strict=False)]


def _operands(given: Sequence[Strided | None]) -> tuple[Parts, Parts, Parts, Addends]:
    return Parts(*given[0:3]), Parts(*given[3:6]), Parts(*given[6:9]), Addends(*given[9:13])


def _numbers(call: Call) -> Numbers:
    epilogue = call.epilogue
    gate = epilogue.activation if isinstance(epilogue.activation, Gated) else _UNGATED
    limit = math.inf if gate.limit is None else gate.limit
    alpha, beta = number_of(epilogue.alpha), number_of(epilogue.beta)
    return Numbers(alpha, beta, float(gate.alpha), float(limit), float(gate.up_offset))


def _shared_alignment(views: Sequence[View | None]) -> int:
    return min(view.alignment if view and view.column_stride == 1 else 0 for view in views)


def _least_aligned(specs: Sequence[OperandSpec]) -> OperandSpec:
    return min(specs, key=lambda spec: _shared_alignment([spec.data]))


def _entry(call: Call, problem: Problem, views: Sequence[View | None]) -> bytes:
    words = []
    for base, view in zip(addresses_of(call), views, strict=False):
        words += [base, view.row_stride, view.column_stride] if view else [0, 0, 0]
    return struct.pack(f"<{len(words) + 3}q", *words, problem.m, problem.n, problem.k)
