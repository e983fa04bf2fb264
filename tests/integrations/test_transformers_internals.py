"""Only `internals` imports from transformers' submodules, which change between releases."""

import re

from support import ROOT


def test_transformers_submodules_are_imported_in_one_file():
    importing = re.compile(r"^\s*(from|import) transformers\.", re.MULTILINE)
    files = (ROOT / "src" / "narrowgemm").rglob("*.py")
    assert [file.name for file in files if importing.search(file.read_text())] == ["internals.py"]
