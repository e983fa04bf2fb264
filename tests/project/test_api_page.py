"""Every public function and class has an example that runs, and docs/api.md shows today's."""

import doctest
import runpy

import pytest
import torch
from support import ROOT

import narrowgemm as ng

TOOL = runpy.run_path(str(ROOT / "tools" / "write_api.py"))
PUBLIC = {
    name: value for module in TOOL["modules"]() for name, value in TOOL["exported"](*module).items()
}
MEMBERS = {
    name: member
    for entry in PUBLIC.items()
    for name, member in TOOL["members"](*entry).items()
    if ">>>" in member.__doc__
}


def test_the_page_is_current():
    assert TOOL["PAGE"].read_text("utf-8") == TOOL["page"](), "run `make docs`"


@pytest.mark.parametrize("name", PUBLIC | MEMBERS)
def test_example(name, tmp_path, monkeypatch):
    docstring = (PUBLIC | MEMBERS)[name].__doc__ or ""
    assert "Example:" in docstring, f"the docstring of {name} has no Example: section"
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(docstring, {"torch": torch, "ng": ng}, name, name, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    log = []
    result = runner.run(test, out=log.append)
    assert result.attempted and not result.failed, "".join(log)
