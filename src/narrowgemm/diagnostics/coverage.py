"""Picks a few trials that, between them, exercise everything a kernel serves.

Nearly every trial costs a compilation, so we do not try every combination. Each pair of operand
formats gets one trial, which takes the layout, size and epilogue that have been used least so far.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from narrowgemm.diagnostics.specs import DTYPES, Arrangement, Kind, ProductSpec, Size, can_swizzle
from narrowgemm.diagnostics.trials import EPILOGUES, Trial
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
# Only M is unaligned, so every kernel takes this. K is five blocks of 128, which catches scales
# that should have been padded to a multiple of four.
_ALIGNED = Size(267, 256, 640)
_SIZES = (_ALIGNED, Size(1, 256, 512), Size(37, 70, 77), Size(13, 202, 416), Size(131, 144, 352))
# This has more of the largest tiles than a GPU has SMs, so a persistent block takes several. It is
# used only where the result is one matrix, since the reference is slow.
_GPU_SIZE = Size(2050, 2304, 256)


class Coverage(NamedTuple):
    """A kernel's trials. If it has none, `refusal` says why."""

    kernel: str
    trials: list[Trial]
    refusal: str | None = None


def cover(kernel: str, target: Target, formats: Collection[Format] = ()) -> Coverage:
    """Picks a kernel's trials. Given `formats`, each trial has an operand in one of them."""
    refusals: Counter[str] = Counter()

    @functools.cache
    def serves(trial: Trial) -> bool:
        if trial.product.size == _GPU_SIZE and not trial.product.layout.has_one_result:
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
            products = (
                ProductSpec(_KINDS[a], _KINDS[b], _ALIGNED, layout) for layout in Arrangement
            )
            served = filter(serves, (Trial(kernel, product, precision) for product in products))
            plain += itertools.islice(served, 1)
    if not plain:
        # Most refusals are about formats. Prefer one that says what the device lacks.
        reason = max(refusals, key=lambda each: (target.arch in each, refusals[each]))
        return Coverage(kernel, [], reason)

    # A kernel without tiles has few variants to compile, and often a separate path for a product
    # with no epilogue. So it gets the plain trials as well.
    has_tiles = bool(plain[0].plan(target).details)
    sizes = (*_SIZES, _GPU_SIZE) if has_tiles and is_gpu(target) else _SIZES
    trials = [*([] if has_tiles else plain), *_varied(plain, sizes, serves)]
    return Coverage(kernel, list(dict.fromkeys(trials)))


def _varied(
    plain: Sequence[Trial], sizes: Sequence[Size], serves: Callable[[Trial], bool]
) -> Iterator[Trial]:
    """Varies each of `plain` once, and then again until no unused value is left to reach."""
    axes: dict[str, Sequence[Any]] = {
        "size": sizes,
        "layout": list(Arrangement),
        "epilogue": list(EPILOGUES),
        "scale_layout": ("linear", "swizzled"),
    }
    seen: Counter[Any] = Counter()
    for turn in itertools.count():
        known = len(seen)
        for trial in plain:
            for axis, values in axes.items():
                # Among equally rare values, prefer one that this layout has not met. Otherwise a
                # layout would always get the same epilogue.
                layout = trial.product.layout
                rarest = sorted(values, key=lambda value: (seen[value], seen[layout, value]))
                trial = next(filter(serves, (_with(trial, axis, value) for value in rarest)))
            product = trial.product
            features = product.size, product.layout, trial.epilogue, product.scale_layout
            if turn == 0 or not all(seen[feature] for feature in features):
                seen.update([*features, (product.layout, trial.epilogue)])
                yield trial
        if len(seen) == known:
            return


def _with(trial: Trial, axis: str, value: Any) -> Trial:
    if axis == "epilogue":
        return replace(trial, epilogue=value)
    if axis == "scale_layout" and not can_swizzle(trial.product.b):
        return trial
    return replace(trial, product=trial.product._replace(**{axis: value}))
