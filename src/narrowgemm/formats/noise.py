"""Counter-based noise for stochastic rounding: the same on every device, in any tiling."""

from torch import Tensor

# Odd multipliers below 2^31, so that a product with 32 bits fits a signed 64-bit integer.
MIX_FIRST, MIX_SECOND = 0x21F0AAAD, 0x735A2D97
_LOW_32 = 0xFFFFFFFF


def uniform_noise(seed: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """A value in [0, 1) for each int64 row and column index. `seed` holds two 31-bit words."""
    by_row = _mix(_mix((rows & _LOW_32) ^ seed[0]) ^ seed[1])
    by_column = _mix((columns + seed[1]) & _LOW_32)
    return (_mix(by_row ^ by_column) >> 8).float() * 2.0**-24


def _mix(word: Tensor) -> Tensor:
    word = ((word ^ (word >> 16)) * MIX_FIRST) & _LOW_32
    word = ((word ^ (word >> 15)) * MIX_SECOND) & _LOW_32
    return word ^ (word >> 15)
