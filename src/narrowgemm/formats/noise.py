"""Counter-based noise for stochastic rounding: the same on every device, in any tiling."""

from torch import Tensor

MIX_FIRST, MIX_SECOND = 0x21F0AAAD, 0x735A2D97  # odd, and below 2^31


def uniform_noise(seed: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """A value in [0, 1) for each int64 row and column index. `seed` holds two 31-bit words."""
    by_row = _mix(_mix((rows ^ seed[0]).int()) ^ seed[1])
    by_column = _mix((columns + seed[1]).int())
    return _shifted(_mix(by_row ^ by_column), 8).float().mul_(2.0**-24)


def _mix(word: Tensor) -> Tensor:
    """An integer hash, in place. Products of int32 wrap just as the kernel's unsigned ones do."""
    word.bitwise_xor_(_shifted(word, 16)).mul_(MIX_FIRST)
    word.bitwise_xor_(_shifted(word, 15)).mul_(MIX_SECOND)
    return word.bitwise_xor_(_shifted(word, 15))


def _shifted(word: Tensor, bits: int) -> Tensor:
    """A logical shift right. torch's own extends the sign."""
    return (word >> bits).bitwise_and_((1 << (32 - bits)) - 1)
