"""`assert_gemm_close`, and the words that say where a result went wrong."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgemm.enums import PRECISIONS
from narrowgemm.errors import require_one_of, require_tensor, wrong_type
from narrowgemm.formats.elements import PLAIN_DTYPES
from narrowgemm.operands.call import Call, as_epilogue, calls_of_lists
from narrowgemm.operands.epilogue import Epilogue
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import Operand
from narrowgemm.testing.bounds import Expectation, expectation

_RESULT_DTYPES = (*PLAIN_DTYPES, torch.float64)


def assert_gemm_close(
    actual: Tensor | Sequence[Tensor],
    a: Operand | Sequence[Operand],
    b: Operand | Sequence[Operand],
    groups: Groups | None = None,
    *,
    gather: Tensor | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    epilogue: Epilogue | None = None,
    precision: str = "high",
    fp8_cores: bool | None = None,
) -> None:
    """Holds every element of `actual` to the precision contract for a @ b.T.

    Each may be (K + 16) * 2^-23 * sum(|a| * |b|) from float64, plus its dtype's rounding. It must
    be NaN just where float64 is. The arguments after `actual` are those of `gemm` or
    `grouped_gemm`, and `actual` may be on another device than they are.

    Args:
        epilogue: alpha, beta, c and relu. The contract bounds no other activation.
        precision: "fast" also allows what MX blocks lose when they are rebased onto E4M3,
            and "fp8" what 16-bit tokens and FP4 weights lose when they are rounded to it.
        fp8_cores: whether FP8 tensor cores ran, which allows 2^-6 * sum(|a| * |b|) more. By
            default, whether `precision` lets them take these operands.

    Raises:
        AssertionError: with the count of wrong elements, their extent, and the worst of them.

    Example:
        >>> a, b = torch.randn(4, 64), ng.quantize(torch.randn(8, 64), "nvfp4")
        >>> ng.testing.assert_gemm_close(ng.gemm(a, b), a, b)
    """
    __tracebackhide__ = True
    require_one_of("precision", precision, PRECISIONS)
    epilogue = as_epilogue(epilogue)
    if epilogue.activation not in (None, "relu") or epilogue.out_format is not None:
        raise ValueError(
            f"epilogue has activation {epilogue.activation!r} and out_format "
            f"{epilogue.out_format}; expected relu or none, and no out_format, "
            "since others have no bound: compare them with narrowgemm.reference"
        )
    call = Call(a, b, groups=groups, gather=gather, bias=bias, epilogue=epilogue)  # type: ignore[arg-type]
    call = call._replace(precision=precision)
    results: dict[str, Any] = {"": actual}
    calls = [call]
    if isinstance(a, list | tuple):
        calls = calls_of_lists(call)
        if not isinstance(actual, list | tuple):
            raise wrong_type("actual", actual, "a list, as the operands are")
        if len(actual) != len(calls):
            raise AssertionError(f"actual has {len(actual)} results; expected {len(calls)}")
        results = {f"In group {i} of the lists: ": each for i, each in enumerate(actual)}
    elif gather is not None and groups is None:
        raise ValueError("gather is given; expected groups that divide the rows too")
    for (where, result), each in zip(results.items(), calls, strict=True):
        require_tensor("actual", result, _RESULT_DTYPES)
        if fault := mismatch(result, expectation(each, result.dtype, fp8_cores)):
            raise AssertionError(where + fault)


def mismatch(actual: Tensor, expected: Expectation, first_column: int = 0) -> str | None:
    """What is wrong with a result, or with its columns from `first_column` on."""
    values, bounds, may_overflow = expected
    if actual.shape != values.shape:
        return f"the result has shape {tuple(actual.shape)}; expected {tuple(values.shape)}"
    found = actual.detach().to(values.device).double()
    misses = (found - values).abs()
    right = (misses <= bounds) | (found == values) | (found.isnan() & values.isnan())
    right |= may_overflow & (found == values.sign() * math.inf)
    if right.all():
        return None

    def place(index: Tensor) -> list[int]:
        *leading, column = index.tolist()
        return [*leading, first_column + column]

    wrong = (~right).nonzero()
    excess = (misses / bounds)[~right].nan_to_num(math.inf, math.inf)
    worst = wrong[excess.argmax()]
    at = tuple(worst.tolist())
    return (
        f"{len(wrong)} of {right.numel()} elements are wrong, "
        f"all from {place(wrong.amin(0))} to {place(wrong.amax(0))}. "
        f"The worst is at {place(worst)}: {found[at]:.9g} where float64 gives {values[at]:.9g}, "
        f"off by {misses[at]:.3g} where {bounds[at]:.3g} is allowed.{_common_factor(found, values)}"
    )


def _common_factor(found: Tensor, values: Tensor) -> str:
    """Names a factor that the whole result is off by, which points to a scale as the cause."""
    factor = (found * values).sum() / values.square().sum()
    fits = (found - factor * values).norm() < 0.005 * found.norm()
    if values.count_nonzero() < 4 or not fits or abs(factor - 1) < 0.01:
        return ""
    return f" The whole result is {factor:.4g} times float64's, as from a wrong global scale."
