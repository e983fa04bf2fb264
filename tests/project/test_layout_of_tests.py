"""Tests share code through the helper modules in tests/, and never through each other."""

import ast
from collections import Counter

from support import ROOT

FILES = sorted((ROOT / "tests").rglob("*.py"))


def imported_test_files(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name for name in modules if ".test_" in f".{name}")


def test_no_file_imports_a_test_file():
    faulty = "import test_a, support\nfrom test_b import x\nfrom ops import test_c"
    assert len(list(imported_test_files(faulty))) == 3
    found = {path.name: list(imported_test_files(path.read_text("utf-8"))) for path in FILES}
    assert not {name: modules for name, modules in found.items() if modules}


def test_no_two_test_files_share_a_name():
    """pytest imports each under its base name."""
    counts = Counter(path.name for path in FILES if path.name.startswith("test_"))
    assert not [name for name, count in counts.items() if count > 1]
