"""Picks the few trials that take a kernel through all it serves.

Nearly every trial costs a compilation. So no two axes are crossed: each pair of operands gets one
trial, which also takes the layout, the size and the ending that have been seen least so far.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from narrowgemm.bench.products import DTYPES, LAYOUTS, Kind, Product, Size, can_swizzle
from narrowgemm.bench.trials import ENDINGS, Trial
from narrowgemm.errors import UnsupportedError
from narrowgemm.formats.format import NAMED_FORMATS, Format
from narrowgemm.hardware.target import Target, is_gpu

_KINDS: dict[str, Kind] = {
    **NAMED_FORMATS,
    **DTYPES,
    "fnuz_row": Format("e4m3fnuz", "row", "fp32"),
}
_PAIRS = (
    ("bf16", "nvfp4", "high"),
    ("fp16", "nvfp4", "high"),
    ("bf16", "mxfp4", "high"),
    ("fp16", "mxfp4", "high"),
    ("nvfp4", "nvfp4", "high"),
    ("mxfp4", "mxfp4", "high"),
    ("mxfp8", "mxfp8", "high"),
    ("mxfp8", "mxfp4", "high"),
    ("mxfp8_e5m2", "mxfp8", "fast"),
    ("mxfp8", "mxfp4", "fast"),
    ("mxfp6_e2m3", "mxfp6_e3m2", "high"),
    ("fp8_tensor", "fp8_tensor", "high"),
    ("fp8_row", "fp8_row", "high"),
    ("fp8_1x128", "fp8_128x128", "high"),
    ("fnuz_row", "fnuz_row", "high"),
    ("e5m2", "fp8_1x128", "exact"),
    ("fp32", "fp8_row", "exact"),
)
# Only M is ragged here, so every kernel takes it. K is five blocks of 128, which padding must fill.
_ALIGNED = Size(267, 256, 640)
_SIZES = (_ALIGNED, Size(1, 256, 512), Size(37, 70, 77), Size(13, 202, 416), Size(131, 144, 352))
# More of the largest tiles than a GPU has multiprocessors. A stack of such results would
# keep the reference too long.
_GPU_SIZE = Size(2050, 2304, 256)
_ONE_RESULT = ("dense", "rows", "gathered")


class Coverage(NamedTuple):
    """Without trials, `refusal` says why."""

    kernel: str
    trials: list[Trial]
    refusal: str | None = None


def cover(kernel: str, target: Target, formats: Collection[Format] = ()) -> Coverage:
    """With `formats`, only the pairs of operands in which one of them is."""
    refusals: Counter[str] = Counter()

    @functools.cache
    def serves(trial: Trial) -> bool:
        if trial.product.size == _GPU_SIZE and trial.product.layout not in _ONE_RESULT:
            return False
        try:
            trial.plan(target)
        except UnsupportedError as error:
            refusals[str(error).partition(f"{kernel} ")[2]] += 1
            return False
        return True

    plain: list[Trial] = []
    for a, b, precision in _PAIRS:
        if not formats or _KINDS[a] in formats or _KINDS[b] in formats:
            products = (Product(_KINDS[a], _KINDS[b], _ALIGNED, layout) for layout in LAYOUTS)
            served = filter(serves, (Trial(kernel, product, precision) for product in products))
            plain += itertools.islice(served, 1)
    if not plain:
        # Most trials miss for their operands, where the owner wants to know what the machine lacks.
        reason = max(refusals, key=lambda each: (target.arch in each, refusals[each]))
        return Coverage(kernel, [], reason)

    # Without tiles, a kernel has few variants, and often a route of its own for a plain product.
    has_tiles = bool(plain[0].plan(target).details)
    sizes = (*_SIZES, _GPU_SIZE) if has_tiles and is_gpu(target) else _SIZES
    trials = [*([] if has_tiles else plain), *_varied(plain, sizes, serves)]
    return Coverage(kernel, list(dict.fromkeys(trials)))


def _varied(
    plain: Sequence[Trial], sizes: Sequence[Size], serves: Callable[[Trial], bool]
) -> Iterator[Trial]:
    """Each of `plain` once, and again for as long as that reaches something new."""
    axes: dict[str, Sequence[Any]] = {
        "size": sizes,
        "layout": LAYOUTS,
        "ending": list(ENDINGS),
        "scale_layout": ("linear", "swizzled"),
    }
    seen: Counter[Any] = Counter()
    for turn in itertools.count():
        known = len(seen)
        for trial in plain:
            for axis, values in axes.items():
                # Ties go to what is new for this layout, so that axes do not move in step.
                layout = trial.product.layout
                rarest = sorted(values, key=lambda value: (seen[value], seen[layout, value]))
                trial = next(filter(serves, (_with(trial, axis, value) for value in rarest)))
            product = trial.product
            features = product.size, product.layout, trial.ending, product.scale_layout
            if turn == 0 or not all(seen[feature] for feature in features):
                seen.update([*features, (product.layout, trial.ending)])
                yield trial
        if len(seen) == known:
            return


def _with(trial: Trial, axis: str, value: Any) -> Trial:
    if axis == "ending":
        return replace(trial, ending=value)
    if axis == "scale_layout" and not can_swizzle(trial.product.b):
        return trial
    return replace(trial, product=trial.product._replace(**{axis: value}))
