"""The compat tests build their own layouts, which must be right too."""

import itertools

import torch
from compat_support import POISON, swizzled


def test_the_swizzle_of_these_tests_follows_the_published_offsets():
    scale = torch.randint(255, (130, 6), dtype=torch.uint8)
    flat = swizzled(scale)
    for r, c in itertools.product(range(130), range(6)):
        tile = r // 128 * 2 + c // 4
        assert flat[tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] == scale[r, c]
    assert (flat == POISON).sum() == 256 * 8 - 130 * 6
