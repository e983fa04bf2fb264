"""`supports`: whether a vendor's own product runs on a target, answered without trying it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from narrowgemm.errors import require_one_of, wrong_type
from narrowgemm.formats.format import full_name
from narrowgemm.hardware.architectures import ARCHITECTURES, Architecture, names_where
from narrowgemm.hardware.offers import DESCRIBED_TORCH, FEATURES, PATHS, Offer
from narrowgemm.hardware.target import (
    LIBRARIES,
    Target,
    architecture_of,
    default_target,
    older_than,
)

_FEATURE_FORM = f"a path and a format, as in 'torch.scaled_mm.nvfp4', of {', '.join(PATHS)}"


@dataclass(frozen=True)
class Support:
    """An answer of `supports`. It is truthy where the feature runs.

    Attributes:
        reason: how it runs, or why it does not and what would help.
        confirmed: False where the answer is inferred, and neither documented nor seen.
        traps: the call is let through and loses the CUDA context, so it must never be tried.
        fnuz: it takes FP8 only in the FNUZ encodings.

    Example:
        >>> answer = ng.supports("torch.scaled_grouped_mm.mxfp8", ng.Target("sm_90"))
        >>> bool(answer), answer.traps
        (False, True)
    """

    supported: bool
    reason: str
    _: KW_ONLY
    confirmed: bool = True
    traps: bool = False
    fnuz: bool = False

    def __bool__(self) -> bool:
        return self.supported

    def __str__(self) -> str:
        return self.reason


def supports(feature: str, target: Target | None = None) -> Support:
    """Whether torch or cuBLAS runs a product itself. Our own products run either way.

    Args:
        feature: `torch.scaled_mm`, `torch.scaled_grouped_mm`, `cublas.matmul` or `cublas.grouped`,
            then a dot and a format's name; `cublas.grouped.bf16`; or `torch.grouped_mm` or
            `torch.grouped_mm_cublaslt`, then a dot and a plain type such as `bf16`.
        target: by default this machine's current GPU, or its CPU.

    Example:
        >>> print(ng.supports("torch.scaled_mm.fp8_row", ng.Target("gfx950", rocm="7.0")))
        torch.scaled_mm.fp8_row on gfx950 needs ROCm 7.1 or later, and this is ROCm 7.0
    """
    feature = as_feature(feature)
    if target is None:
        target = default_target()
    elif not isinstance(target, Target):
        raise wrong_type("target", target, "a Target, such as Target('sm_90')")
    offer = offer_for(feature, target)
    if offer is None:
        return _absent(feature, target)
    if not offer.runs:
        return _barred(feature, target, offer)
    if lacks := _lacks(target, offer):
        reason = f"{feature} on {target.arch} needs {'; it also needs '.join(lacks)}"
        return Support(False, _hedged(reason, offer.confirmed), confirmed=offer.confirmed)
    return _offered(feature, target, offer)


def as_feature(feature: str) -> str:
    if not isinstance(feature, str):
        raise wrong_type("feature", feature, "a name such as 'torch.scaled_mm.nvfp4'")
    path, dot, format = feature.lower().rpartition(".")
    require_one_of("feature", name := path + dot + full_name(format), FEATURES, _FEATURE_FORM)
    return name


def offer_for(feature: str, target: Target) -> Offer | None:
    """The offer in the target's row, or the later one that the target is known to have reached."""
    offer = architecture_of(target).offers.get(feature)
    while offer and offer.later and _has_reached(target, offer.later):
        offer = offer.later
    return offer


def offered_formats(path: str) -> list[str]:
    """Those of which some architecture has an offer."""
    rows = ARCHITECTURES.values()
    return [name for name in PATHS[path] if any(f"{path}.{name}" in row.offers for row in rows)]


def _least_versions(offer: Offer) -> dict[str, str]:
    return {name: least for name in LIBRARIES if (least := getattr(offer, name))}


def _has_reached(target: Target, offer: Offer) -> bool:
    known = all(getattr(target, name) for name in _least_versions(offer))
    return known and not _lacks(target, offer)


def _lacks(target: Target, offer: Offer) -> list[str]:
    lacks = [
        f"{LIBRARIES[name]} {least} or later, and this is {LIBRARIES[name]} {getattr(target, name)}"
        for name, least in _least_versions(offer).items()
        if older_than(getattr(target, name), least)
    ]
    if offer.mslk and target.mslk is False:
        lacks.append("a build of torch with USE_MSLK, which this one lacks")
    if offer.cutlass and target.windows:
        until = offer.cutlass_until_cublas
        if until is None:
            lacks.append("torch's CUTLASS kernels, which its builds for Windows lack")
        elif older_than(target.cublas, until):
            lacks.append(f"cuBLAS {until} or later on Windows, and this is cuBLAS {target.cublas}")
    return lacks


def _offered(feature: str, target: Target, offer: Offer) -> Support:
    given = [
        f"{LIBRARIES[name]} {least} or later" for name, least in _least_versions(offer).items()
    ]
    given += ["a build of torch with USE_MSLK"] * offer.mslk
    reason = f"{feature} runs on {target.arch}" + (f", given {_listed(given)}" if given else "")
    notes = [offer.note] * bool(offer.note)
    notes += ["in e4m3fnuz and not in e4m3"] * offer.fnuz
    undescribed = feature.startswith("torch.") and older_than(target.torch, DESCRIBED_TORCH)
    notes += [f"as of torch {DESCRIBED_TORCH}, and this is {target.torch}"] * undescribed
    confirmed = offer.confirmed and not undescribed
    reason += f": {'; '.join(notes)}" if notes else ""
    return Support(True, _hedged(reason, confirmed), confirmed=confirmed, fnuz=offer.fnuz)


def _barred(feature: str, target: Target, offer: Offer) -> Support:
    fault = (
        f"traps on {target.arch}: {offer.note} and loses the CUDA context, so never try it"
        if offer.traps
        else f"is not offered on {target.arch}: {offer.note}"
    )
    reason = f"{_hedged(f'{feature} {fault}', offer.confirmed)}; it runs on {_homes(feature)}"
    return Support(False, reason, confirmed=offer.confirmed, traps=offer.traps)


def _absent(feature: str, target: Target) -> Support:
    path, _, format = feature.rpartition(".")
    if format not in offered_formats(path):
        formats = _listed(offered_formats(path))
        return Support(
            False, f"{feature} runs neither on {target.arch} nor elsewhere; {path} takes {formats}"
        )
    known = architecture_of(target).is_surveyed
    verdict = "does not run" if known else "is not known to run"
    reason = f"{feature} {verdict} on {target.arch}; it runs on {_homes(feature)}"
    return Support(False, reason, confirmed=known)


def _homes(feature: str) -> str:
    def runs_there(row: Architecture) -> bool:
        offer = row.offers.get(feature)
        while offer and not (offer.runs and offer.confirmed):
            offer = offer.later
        return offer is not None

    return _listed(names_where(runs_there))


def _hedged(reason: str, confirmed: bool) -> str:
    return reason if confirmed else f"{reason} (unconfirmed)"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
