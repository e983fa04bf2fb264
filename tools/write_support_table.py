"""Rewrites the tables in docs/hardware.md from narrowgemm/hardware/architectures.py."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from narrowgemm.hardware.architectures import ARCHITECTURES
from narrowgemm.hardware.features import offered_formats
from narrowgemm.hardware.offers import PATHS, Offer
from narrowgemm.hardware.target import LIBRARIES

PAGE = Path(__file__).parents[1] / "docs" / "hardware.md"
_START, _END = "<!-- tools/write_support_table.py writes from here -->\n", "<!-- to here -->\n"


def rewritten(page: str) -> str:
    before, after = page.partition(_START)[0], page.partition(_END)[2]
    tables = "".join(f"{line}\n" for path in PATHS for line in _table(path))
    return f"{before}{_START}{tables}\n{_END}{after}"


def _table(path: str) -> Iterator[str]:
    """Architectures whose answers agree share a row."""
    formats, rows = offered_formats(path), defaultdict(list)
    for arch, row in ARCHITECTURES.items():
        answers = [_answer(row.offers.get(f"{path}.{format}")) for format in formats]
        if any(answers):
            rows[tuple(answers)].append(arch)
    yield from ("", _row([f"`{path}`", *formats]), "|---" * (len(formats) + 1) + "|")
    yield from (_row([", ".join(archs), *answers]) for answers, archs in rows.items())


def _answer(offer: Offer | None) -> str:
    """A later offer shows only where it changes the confidence."""
    if offer is None:
        return ""
    later = offer.later
    if later is None or later.confirmed == offer.confirmed:
        return _words(offer)
    change = "confirmed" if later.confirmed else "?"
    return f"{_words(offer)}; {change} from {_words(later).rstrip('?')}"


def _words(offer: Offer) -> str:
    needs = [
        f"{name} {getattr(offer, key)}" for key, name in LIBRARIES.items() if getattr(offer, key)
    ]
    flags = {
        "MSLK": offer.mslk,
        "CUTLASS": offer.cutlass and not offer.cutlass_until_cublas,
        f"cuBLAS {offer.cutlass_until_cublas} or CUTLASS": offer.cutlass_until_cublas,
        "contiguous": offer.contiguous_only,
        "FNUZ": offer.fnuz,
        "loop": offer.loops,
    }
    needs += [word for word, holds in flags.items() if holds]
    verdict = (", ".join(needs) or "yes") if offer.runs else "**traps**" if offer.traps else "no"
    return verdict + "?" * (not offer.confirmed)


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
