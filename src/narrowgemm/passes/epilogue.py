"""The epilogue as a pass of its own, for backends that first write out the fp32 accumulator."""

from typing import NamedTuple

from torch import Tensor

from narrowgemm.formats.codec import saturating_cast
from narrowgemm.formats.lifting import SPARE_BINADES, power_of_two
from narrowgemm.kernels.tiling import Dot, Tiling
from narrowgemm.operands.call import Call, c_of
from narrowgemm.passes.activations import activated
from narrowgemm.problem import OperandSpec, describe, view_of

_TILING = Tiling(
    block_m=16, block_n=256, block_k=16, warps=4, stages=1, dot=Dot.none, native_fp8=False
)


class PendingScales(NamedTuple):
    """Scales still to be applied to the accumulator: a's and b's, each [rows or 1, 1]."""

    a: Tensor | None = None
    b: Tensor | None = None


def apply_epilogue(accumulator: Tensor, pending: PendingScales, call: Call) -> None:
    """Writes `call.out` from the accumulator of one dense matrix, which it may overwrite."""
    epilogue, c, out = call.epilogue, c_of(call), call.out
    assert isinstance(out, Tensor)
    for factor in _in_safe_order(pending):
        accumulator *= factor
    if call.gather is not None:
        accumulator.masked_fill_(((call.gather < 0) | (call.gather >= call.a.shape[0]))[:, None], 0)
    if isinstance(epilogue.alpha, Tensor) or epilogue.alpha != 1:
        accumulator *= epilogue.alpha
    if c is not None:
        accumulator += c.float() * epilogue.beta
    if call.bias is not None:
        accumulator += call.bias
    y = activated(accumulator, epilogue.activation, call.batch_invariant)
    if y is not out:
        out.copy_(saturating_cast(y, out.dtype) if out.element_size() == 1 else y)


def apply_epilogue_fused(accumulator: Tensor, pending: PendingScales, call: Call) -> None:
    """`apply_epilogue` as one Triton kernel: the product's, with no main loop. It has no gather."""
    from narrowgemm.kernels.triton.launch import run_epilogue_alone

    # To the kernel, these are two operands that have nothing but their global scales.
    scales = [
        OperandSpec(view_of(accumulator), global_scale=None if s is None else view_of(s))
        for s in pending
    ]
    problem = describe(call._replace(a=accumulator, b=accumulator.T))._replace(
        a=scales[0], b=scales[1], k=1
    )
    run_epilogue_alone(problem, _TILING, call, accumulator, *pending)


def _in_safe_order(pending: PendingScales) -> list[Tensor]:
    """Factors to apply in turn. a's scale times b's could leave fp32's range by itself."""
    a, b = pending.a, None if pending.b is None else pending.b.T
    if a is None or b is None:
        return [scale for scale in (a, b) if scale is not None]
    power = power_of_two(a, -SPARE_BINADES, SPARE_BINADES)
    return [power, b, a / power]
