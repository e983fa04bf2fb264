"""For each format on a target: what the vendor offers, and what we would run."""

from typing import NamedTuple

import torch

from narrowgemm.diagnostics.specs import Arrangement, ProductSpec, Size, meta_operand
from narrowgemm.formats.format import NAMED_FORMATS, Format
from narrowgemm.hardware.features import Support, supports
from narrowgemm.hardware.offers import PATHS
from narrowgemm.hardware.target import Target
from narrowgemm.ops.products import explain

SIDE, EXPERTS = 4096, 8


class FormatSurvey(NamedTuple):
    """`vendor` is by path, as in torch.scaled_mm, and `kernels` by use."""

    format: str
    vendor: dict[str, Support]
    kernels: dict[str, str]


def survey(target: Target) -> list[FormatSurvey]:
    """The named formats, and then the plain types that the vendor's grouped products take."""
    names = dict.fromkeys(name for formats in PATHS.values() for name in formats)
    return [
        FormatSurvey(
            name,
            {path: supports(f"{path}.{name}", target) for path in PATHS if name in PATHS[path]},
            _kernels(NAMED_FORMATS[name], target) if name in NAMED_FORMATS else {},
        )
        for name in names
    ]


def _kernels(format: Format, target: Target) -> dict[str, str]:
    # Two-dimensional blocks are for weights. Their tokens get blocks of the same length in one row.
    block = format.block[1] if isinstance(format.block, tuple) else format.block
    tokens, square = Format(format.element, block, format.scale), Size(SIDE, SIDE, SIDE)
    uses = {
        "bf16, 1 row": ProductSpec(torch.bfloat16, format, square._replace(m=1)),
        f"bf16, {SIDE} rows": ProductSpec(torch.bfloat16, format, square),
        "quantised": ProductSpec(tokens, format, square),
        "quantised, grouped": ProductSpec(tokens, format, square, Arrangement.m_grouped, EXPERTS),
    }
    return {
        use: explain(**product.arguments(meta_operand, "meta"), target=target).kernel
        for use, product in uses.items()
    }
