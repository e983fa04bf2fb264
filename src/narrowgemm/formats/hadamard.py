"""The random Hadamard transform of NVFP4 training, which spreads an outlier over 16 values.

Each 16 values v become (v * d) H / 4, with H[i, j] = (-1)^popcount(i & j) and fixed signs d.
That is orthogonal, so it cancels in a product whose operands both took it along K.
"""

import torch
from torch import Tensor

SIZE = 16
# Bit i is set where d[i] is -1. These are TransformerEngine's signs.
NEGATIVE_SIGNS = sum(1 << i for i, sign in enumerate("+++-+------+-+--") if sign == "-")


def transform_columns(x: Tensor) -> Tensor:
    """Transforms each 16 rows of [..., R, C], in fp32. The kernel adds in this order too."""
    negative = NEGATIVE_SIGNS >> torch.arange(SIZE, device=x.device) & 1
    runs = x.unflatten(-2, (-1, SIZE)) * (0.25 - 0.5 * negative.float())[:, None]
    spare = torch.empty_like(runs)
    for distance in (1, 2, 4, 8):
        first, second = runs.unflatten(-2, (-1, 2, distance)).unbind(-3)
        sums, differences = spare.unflatten(-2, (-1, 2, distance)).unbind(-3)
        torch.add(first, second, out=sums)
        torch.sub(first, second, out=differences)
        runs, spare = spare, runs
    return runs.flatten(-3, -2)
