"""The manual's code runs, its links lead somewhere, and what is generated in it is current."""

import re
import runpy

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(path):
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)), names)
    return names


def test_the_readme(capsys):
    names = run_examples(ROOT / "README.md")
    assert names["hidden"].shape == (16, 256) and names["hidden"].dequantize().isfinite().all()
    assert names["model"][0].packed.shape == (512, 1024)
    assert "not eager.tiles" in capsys.readouterr().out


def test_modules(capsys):
    page = ROOT / "docs" / "modules.md"
    run_examples(page)
    assert f"```text\n{capsys.readouterr().out}```" in page.read_text()


def test_training():
    model = run_examples(ROOT / "docs" / "training.md")["model"]
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings]


def test_the_table_of_hardware_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "write_support_table.py"))
    page = tool["PAGE"].read_text()
    assert "| sm_90 |" in page and tool["rewritten"](page) == page
