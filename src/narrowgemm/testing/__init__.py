"""For the tests of your own kernels: skips, operands with exact products, and a checker."""

from narrowgemm.testing.closeness import assert_gemm_close
from narrowgemm.testing.integers import integer_operand, integer_operands
from narrowgemm.testing.skips import requires, requires_arch, skip_on

__all__ = [
    "assert_gemm_close",
    "integer_operand",
    "integer_operands",
    "requires",
    "requires_arch",
    "skip_on",
]
