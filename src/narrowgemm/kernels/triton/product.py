"""The product kernel, for any two operands in any layout. launch.py is the host's side of it.

One program computes one [BLOCK_M, BLOCK_N] tile of the result: scheduler.py says which, mainloop.py
or block_scaled.py accumulates it along K, and epilogue.py stores it.
"""

import triton
import triton.language as tl

from narrowgemm.enums import Layout
from narrowgemm.kernels.addresses import Slots
from narrowgemm.kernels.tiling import Dot
from narrowgemm.kernels.triton.arguments import (
    Constants,
    Encoding,
    OperandViews,
    RuleConfig,
    Strided,
)
from narrowgemm.kernels.triton.block_scaled import multiply_scaled
from narrowgemm.kernels.triton.epilogue import (
    EpilogueScalars,
    EpilogueViews,
    b_rows_of,
    run_epilogue,
)
from narrowgemm.kernels.triton.lifting import epilogue_scale, scale_accumulator
from narrowgemm.kernels.triton.mainloop import OperandRows, multiply
from narrowgemm.kernels.triton.scheduler import GroupViews, WorkTile, find_work
from narrowgemm.kernels.triton.tiles import address

# A list's table has one entry of int64 words for each product: the address, row stride and column
# stride of each of these slots, and then m, n and k. A list has no groups, and no gather.
LIST_SLOTS = tl.constexpr(Slots._fields[: Slots._fields.index("group_values")])
SIZES_AT = tl.constexpr(3 * len(LIST_SLOTS.value))
ENTRY_WORDS = tl.constexpr(SIZES_AT.value + 3)


class ProductConfig(Constants):
    """All that is compiled into the kernel."""

    a: Encoding
    b: Encoding
    out: Encoding
    out_rule: RuleConfig  # unread unless the result has a format
    layout: Layout
    group_kind: str  # a `GroupKind`, or "none"
    segments: int  # a power of two with room for the scheduler's segments
    activation: str  # an `Activation`, or "none"
    gate_layout: str  # a `GateLayout`, or "none"
    block_m: int
    block_n: int
    block_k: int
    stages: int
    even_k: bool  # whether BLOCK_K divides K
    dot: Dot
    promotes: bool  # whether each K block is accumulated apart, and then added in fp32
    scales_each_k_block: bool  # whether its scales are applied then too
    lifts: bool  # whether the elements take the powers of two of the accumulator's scales
    batch_invariant: bool
    # For each of LIST_SLOTS, the alignment in bytes that every product of the list has there, or 0
    # if some have strided columns.
    list_alignments: tuple[int, ...]


@triton.jit
def _run_tile(
    a: OperandViews,
    b: OperandViews,
    out: OperandViews,
    epilogue: EpilogueViews,
    scalars: EpilogueScalars,
    work: WorkTile,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_height: tl.tensor,
    gather: Strided,
    accumulated: Strided,
    CONFIG: tl.constexpr,
) -> None:
    a_rows = tl.minimum(work.m_begin + tl.arange(0, CONFIG.block_m), m - 1).to(tl.int64)[:, None]
    b_rows = b_rows_of(work, n, CONFIG)[:, None]
    if gather is not None:
        wanted = tl.load(gather.base + a_rows).to(tl.int64)
        a_rows = tl.minimum(tl.maximum(wanted, 0), a_height - 1)
    a_side = OperandRows(a, a_rows, epilogue_scale(a, work.group, a_rows, CONFIG.a))
    b_side = OperandRows(b, b_rows, epilogue_scale(b, work.group, b_rows, CONFIG.b))
    if accumulated is not None:
        accumulator = tl.load(address(accumulated, work.group, a_rows, tl.trans(b_rows)))
    else:
        # A tile with no live rows skips the main loop.
        live = WorkTile(
            group=work.group,
            m_begin=work.m_begin,
            m_end=work.m_end,
            live_end=work.live_end,
            n_tile=work.n_tile,
            k_begin=work.k_begin,
            k_end=tl.where(work.m_begin < work.live_end, work.k_end, 0),
        )
        if CONFIG.dot == "block_scaled" or CONFIG.dot == "block_scaled_fp8":
            accumulator = multiply_scaled(a_side, b_side, live, k, CONFIG)
        else:
            accumulator = multiply(a_side, b_side, live, k, CONFIG)
    if not CONFIG.scales_each_k_block:
        b_scale = tl.trans(b_side.scale)
        accumulator, factor = scale_accumulator(accumulator, a_side.scale, b_scale, CONFIG)
        accumulator *= factor
    # An empty sum is zero, as is a row gathered from outside `a`, even under a NaN scale.
    accumulator = tl.where(work.k_begin < work.k_end, accumulator, 0.0)
    if gather is not None:
        accumulator = tl.where(wanted == a_rows, accumulator, 0.0)
    run_epilogue(accumulator, out, epilogue, scalars, work, m, n, CONFIG)


@triton.jit(do_not_specialize=["total", "count", "m", "a_height"])
def product_kernel(
    a: OperandViews,
    b: OperandViews,
    out: OperandViews,
    epilogue: EpilogueViews,
    groups: GroupViews,
    gather: Strided,
    accumulated: Strided,
    scalars: EpilogueScalars,
    total: tl.tensor,
    count: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_height: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Given `accumulated`, another kernel's fp32 product, it runs only the epilogue on that.

    `total` is `Groups.total` where that is a number, `count` the number of groups or matrices, and
    `a_height` the rows of `a`, which differ from `m` under a gather.
    """
    work = find_work(groups, total, count, m, n, k, CONFIG)
    if work.m_begin < work.m_end:
        _run_tile(
            a=a,
            b=b,
            out=out,
            epilogue=epilogue,
            scalars=scalars,
            work=work,
            m=m,
            n=n,
            k=k,
            a_height=a_height,
            CONFIG=CONFIG,
            gather=gather,
            accumulated=accumulated,
        )


@triton.constexpr_function
def _slot_number(name: str) -> tl.constexpr:
    return list(LIST_SLOTS.value).index(name)  # Triton refuses a method of a global


@triton.jit
def _listed(view: Strided, entry: tl.tensor, NAME: tl.constexpr, CONFIG: tl.constexpr) -> Strided:
    """The slot NAME of a table's entry, with the dtype of `view`; or None, if that is None."""
    if view is not None:
        slot: tl.constexpr = _slot_number(NAME)
        alignment: tl.constexpr = CONFIG.list_alignments[slot]
        base = tl.load(entry + 3 * slot).to(view.base.dtype)
        row_stride, column_stride = tl.load(entry + 3 * slot + 1), tl.load(entry + 3 * slot + 2)
        if alignment > 0:
            item_bytes: tl.constexpr = view.base.dtype.element_ty.primitive_bitwidth // 8
            base, column_stride = tl.multiple_of(base, alignment), 1
            row_stride = tl.multiple_of(row_stride, alignment // item_bytes)
        return Strided(base, 0, row_stride, column_stride)


@triton.jit
def list_kernel(
    a: OperandViews,
    b: OperandViews,
    out: OperandViews,
    epilogue: EpilogueViews,
    scalars: EpilogueScalars,
    table: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Each row of the grid is one dense product, from `table`. The views give only the dtypes."""
    entry = table + tl.program_id(1) * ENTRY_WORDS
    m = tl.load(entry + SIZES_AT).to(tl.int32)
    n = tl.load(entry + SIZES_AT + 1).to(tl.int32)
    k = tl.load(entry + SIZES_AT + 2).to(tl.int32)
    work = find_work(groups=None, total=0, count=1, m=m, n=n, k=k, CONFIG=CONFIG)
    if work.m_begin < work.m_end:
        _run_tile(
            a=OperandViews(
                _listed(a.data, entry, "a_data", CONFIG),
                _listed(a.scale, entry, "a_scale", CONFIG),
                _listed(a.global_scale, entry, "a_global_scale", CONFIG),
            ),
            b=OperandViews(
                _listed(b.data, entry, "b_data", CONFIG),
                _listed(b.scale, entry, "b_scale", CONFIG),
                _listed(b.global_scale, entry, "b_global_scale", CONFIG),
            ),
            out=OperandViews(
                _listed(out.data, entry, "out_data", CONFIG),
                _listed(out.scale, entry, "out_scale", CONFIG),
                _listed(out.global_scale, entry, "out_global_scale", CONFIG),
            ),
            epilogue=EpilogueViews(
                _listed(epilogue.bias, entry, "bias", CONFIG),
                _listed(epilogue.c, entry, "c", CONFIG),
                _listed(epilogue.alpha, entry, "alpha", CONFIG),
                _listed(epilogue.beta, entry, "beta", CONFIG),
            ),
            scalars=scalars,
            work=work,
            m=m,
            n=n,
            k=k,
            a_height=m,
            CONFIG=CONFIG,
            gather=None,
            accumulated=None,
        )
