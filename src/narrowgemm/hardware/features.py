"""`supports`: whether a vendor's own product runs on a target, answered without trying it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from narrowgemm.errors import require_one_of, wrong_type
from narrowgemm.hardware.table import DESCRIBED_TORCH, KNOWN_ARCHS, PATHS, Cell
from narrowgemm.hardware.target import LIBRARIES, Target, default_target, older_than

FEATURES = {
    f"{path}.{format}": cells for path, rows in PATHS.items() for format, cells in rows.items()
}
_FEATURE_FORM = f"a path and a format, as in 'torch.scaled_mm.nvfp4', of {', '.join(PATHS)}"


@dataclass(frozen=True)
class Support:
    """An answer of `supports`. It is truthy where the feature runs.

    Attributes:
        reason: how it runs, or why it does not and what would help.
        confirmed: False where the answer is inferred, and neither documented nor seen.
        traps: the call is let through and loses the CUDA context, so it must never be tried.
        fnuz: it takes FP8 only in the FNUZ encodings.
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
    """
    feature = as_feature(feature)
    if target is None:
        target = default_target()
    elif not isinstance(target, Target):
        raise wrong_type("target", target, "a Target, such as Target('sm_90')")
    cells = [cell for cell in FEATURES[feature] if target.arch in cell.archs]
    if not cells:
        return _absent(feature, target)
    cell = next((later for later in cells[:0:-1] if _has_reached(target, later)), cells[0])
    if not cell.runs:
        return _barred(feature, target, cell)
    if lacks := _lacks(target, cell):
        reason = f"{feature} on {target.arch} needs {'; it also needs '.join(lacks)}"
        return Support(False, _hedged(reason, cell.confirmed), confirmed=cell.confirmed)
    return _offered(feature, target, cell)


def as_feature(feature: str) -> str:
    if not isinstance(feature, str):
        raise wrong_type("feature", feature, "a name such as 'torch.scaled_mm.nvfp4'")
    require_one_of("feature", feature.lower(), FEATURES, _FEATURE_FORM)
    return feature.lower()


def _least_versions(cell: Cell) -> dict[str, str]:
    return {name: least for name in LIBRARIES if (least := getattr(cell, name))}


def _has_reached(target: Target, cell: Cell) -> bool:
    known = all(getattr(target, name) for name in _least_versions(cell))
    return known and not _lacks(target, cell)


def _lacks(target: Target, cell: Cell) -> list[str]:
    lacks = [
        f"{LIBRARIES[name]} {least} or later, and this is {LIBRARIES[name]} {getattr(target, name)}"
        for name, least in _least_versions(cell).items()
        if older_than(getattr(target, name), least)
    ]
    if cell.mslk and target.mslk is False:
        lacks.append("a build of torch with USE_MSLK, which this one lacks")
    return lacks


def _offered(feature: str, target: Target, cell: Cell) -> Support:
    given = [f"{LIBRARIES[name]} {least} or later" for name, least in _least_versions(cell).items()]
    given += ["a build of torch with USE_MSLK"] * cell.mslk
    reason = f"{feature} runs on {target.arch}" + (f", given {_listed(given)}" if given else "")
    notes = [cell.note] * bool(cell.note)
    notes += ["in e4m3fnuz and not in e4m3"] * cell.fnuz
    undescribed = feature.startswith("torch.") and older_than(target.torch, DESCRIBED_TORCH)
    notes += [f"as of torch {DESCRIBED_TORCH}, and this is {target.torch}"] * undescribed
    confirmed = cell.confirmed and not undescribed
    reason += f": {'; '.join(notes)}" if notes else ""
    return Support(True, _hedged(reason, confirmed), confirmed=confirmed, fnuz=cell.fnuz)


def _barred(feature: str, target: Target, cell: Cell) -> Support:
    fault = (
        f"traps on {target.arch}: {cell.note} and loses the CUDA context, so never try it"
        if cell.traps
        else f"is not offered on {target.arch}: {cell.note}"
    )
    reason = f"{_hedged(f'{feature} {fault}', cell.confirmed)}; it runs on {_homes(feature)}"
    return Support(False, reason, confirmed=cell.confirmed, traps=cell.traps)


def _absent(feature: str, target: Target) -> Support:
    if not FEATURES[feature]:
        path = feature.rpartition(".")[0]
        formats = _listed([format for format, cells in PATHS[path].items() if cells])
        return Support(
            False, f"{feature} runs neither on {target.arch} nor elsewhere; {path} takes {formats}"
        )
    known = target.arch in KNOWN_ARCHS
    verdict = "does not run" if known else "is not known to run"
    reason = f"{feature} {verdict} on {target.arch}; it runs on {_homes(feature)}"
    return Support(False, reason, confirmed=known)


def _homes(feature: str) -> str:
    cells = [cell for cell in FEATURES[feature] if cell.runs and cell.confirmed]
    archs = {arch for cell in cells for arch in cell.archs}
    return _listed(sorted(archs, key=lambda arch: (arch.startswith("gfx"), len(arch), arch)))


def _hedged(reason: str, confirmed: bool) -> str:
    return reason if confirmed else f"{reason} (unconfirmed)"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
