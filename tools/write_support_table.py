"""Rewrites the tables in docs/hardware.md from narrowgemm/hardware/table.py."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from narrowgemm.hardware.table import KNOWN_ARCHS, PATHS, Cell
from narrowgemm.hardware.target import LIBRARIES

PAGE = Path(__file__).parents[1] / "docs" / "hardware.md"
_START, _END = "<!-- tools/write_support_table.py writes from here -->\n", "<!-- to here -->\n"


def rewritten(page: str) -> str:
    before, after = page.partition(_START)[0], page.partition(_END)[2]
    tables = "".join(f"{line}\n" for path in PATHS for line in _table(path))
    return f"{before}{_START}{tables}\n{_END}{after}"


def _table(path: str) -> Iterator[str]:
    """Architectures whose answers agree share a row."""
    formats = {format: cells for format, cells in PATHS[path].items() if cells}
    named = [arch for cells in formats.values() for cell in cells for arch in cell.archs]
    rows = defaultdict(list)
    for arch in dict.fromkeys([*KNOWN_ARCHS, *named]):
        answers = [
            _answer([cell for cell in cells if arch in cell.archs]) for cells in formats.values()
        ]
        if any(answers):
            rows[tuple(answers)].append(arch)
    yield from ("", _row([f"`{path}`", *formats]), "|---" * (len(formats) + 1) + "|")
    yield from (_row([", ".join(archs), *answers]) for answers, archs in rows.items())


def _answer(cells: Sequence[Cell]) -> str:
    """Later cells hold from later versions on, and show only where they change the confidence."""
    changes = [
        f"{'confirmed' if cell.confirmed else '?'} from {_words(cell).rstrip('?')}"
        for cell in cells[1:]
        if cell.confirmed != cells[0].confirmed
    ]
    return "; ".join([*map(_words, cells[:1]), *changes])


def _words(cell: Cell) -> str:
    needs = [
        f"{name} {getattr(cell, key)}" for key, name in LIBRARIES.items() if getattr(cell, key)
    ]
    needs += ["MSLK"] * cell.mslk + ["FNUZ"] * cell.fnuz + ["loop"] * ("loop" in cell.note)
    verdict = (", ".join(needs) or "yes") if cell.runs else "**traps**" if cell.traps else "no"
    return verdict + "?" * (not cell.confirmed)


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
