"""The manual's code runs, its signatures are the real ones, and its links lead somewhere.

A block fenced `python` is run, after the earlier ones of its page. A `text` block that follows it
directly shows what it prints. A block fenced `python signature` is compared with the code.
"""

import functools
import inspect
import re
import runpy
import subprocess
import sys
import textwrap
from typing import NamedTuple

import pytest
import torch
from checkpoint_support import tiny_model
from support import ROOT, python_environment

import narrowgemm as ng

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in PAGES if page.exists()]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
FENCE = re.compile(r"^([ >]*)(```+|~~~+)(.*)\n((?s:.*?))^\1\2[ ]*$", re.MULTILINE)
# Where a signature's name is looked up, if it does not begin with `ng.`.
SCOPES = (ng, ng.nn, ng.checkpoint, ng.compat, ng.parallel, ng.testing)
NAMES = {"torch": torch, "ng": ng} | {name: getattr(ng, name) for name in ng.__all__}


class Block(NamedTuple):
    language: str
    code: str
    line: int  # of the opening fence
    is_output: bool  # whether it is text that directly follows a block that runs


def blocks_of(text):
    blocks, end = [], 0
    for found in FENCE.finditer(text):
        line, gap = text.count("\n", 0, found.start()) + 1, text[end : found.start()]
        language, follows_code = found[3].strip(), blocks and blocks[-1].language == "python"
        is_output = language == "text" and bool(follows_code) and not gap.strip()
        blocks.append(Block(language, textwrap.dedent(found[4]), line, is_output))
        end = found.end()
    return blocks


def unchecked_python(text, allowed=("python", "python signature")):
    """Fences of Python that no test would run, by their language or else by their look."""
    look = re.compile(r"^(>>> |import \w|from \S+ import |(\w+ = )?(ng|torch)\.[\w.]+\()", re.M)
    return [
        f"line {block.line}: ```{block.language}"
        for block in blocks_of(text)
        if block.language not in allowed
        and not block.is_output
        and (re.match(r"\W*i?py", block.language.lower()) or look.search(block.code))
    ]


def run_page(text, folder):
    """In a process of its own, from a script whose line numbers are the page's."""
    blocks, script = blocks_of(text), ""
    for block in blocks:
        if block.language == "python":
            script += "\n" * (block.line - script.count("\n")) + block.code
    if not script:
        return
    (folder / "page.py").write_text(script, "utf-8")
    (folder / "work").mkdir()
    if 'from_pretrained("smol-nvfp4")' in script:
        write_tiny_checkpoint(folder / "work" / "smol-nvfp4")
    done = subprocess.run(
        [sys.executable, folder / "page.py"],
        cwd=folder / "work",
        env=python_environment(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", PYTHONUTF8="1"),
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    for block in blocks:
        if block.is_output:
            assert block.code in done.stdout, f"line {block.line} is not in:\n{done.stdout}"


def write_tiny_checkpoint(folder):
    """Stands in for what the README's command makes from a download."""
    import tokenizers
    import transformers

    model = tiny_model("llama")
    ng.quantize_model(model)
    ng.save_pretrained(model, folder)
    words = tokenizers.models.WordLevel({str(i): i for i in range(48)}, unk_token="3")
    tokenizer = tokenizers.Tokenizer(words)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def look_up(name):
    for scope in SCOPES:
        try:
            return functools.reduce(getattr, name.removeprefix("ng.").split("."), scope)
        except AttributeError:
            continue
    raise AssertionError(f"{name} is not a public name")


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in found if each.name != "self"]


def check_signatures(code):
    """Each is `name(parameters)`, perhaps over several lines, perhaps with `-> result`."""
    before, *signatures = re.split(r"^(?=[\w.]+\()", re.sub(r"#.*", "", code), flags=re.MULTILINE)
    assert signatures and not before.strip(), f"not only signatures:\n{code}"
    for signature in signatures:
        name, _, rest = signature.partition("(")
        scope = dict(NAMES)
        exec(f"from __future__ import annotations\ndef shown({rest.strip()}: pass", scope)
        assert parameters(scope["shown"]) == parameters(look_up(name)), name


@each_page
def test_every_python_block_is_checked(page):
    # test_api_page.py runs the doctests that docs/api.md shows.
    doctests = ["pycon"] * (page.name == "api.md")
    assert not unchecked_python(page.read_text("utf-8"), ["python", "python signature", *doctests])


@each_page
def test_its_blocks_run(page, tmp_path):
    run_page(page.read_text("utf-8"), tmp_path)


@each_page
def test_its_signatures_are_the_real_ones(page):
    for block in blocks_of(page.read_text("utf-8")):
        if block.language == "python signature":
            check_signatures(block.code)


@each_page
def test_links(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCE.sub("", target.read_text("utf-8")), re.M)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in anchors, f"{file}#{anchor}"


def test_the_table_of_hardware_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "write_support_table.py"))
    page = tool["PAGE"].read_text("utf-8")
    assert "| sm_90 |" in page and tool["rewritten"](page) == page, "run `make docs`"


@pytest.mark.parametrize("fence", ["```py\nx\n```", "~~~Python\nx\n~~~", "```\nng.gemm(a, b)\n```"])
def test_another_python_fence_is_refused(fence):
    assert unchecked_python(f"Text.\n\n{fence}\n")


@pytest.mark.parametrize(
    "text", ["- Item.\n\n  ```python\n  1 / 0\n  ```", "```python\nprint(1)\n```\n```text\n2\n```"]
)
def test_a_block_that_fails_or_prints_otherwise_is_noticed(text, tmp_path):
    with pytest.raises(AssertionError, match=r"ZeroDivisionError|is not in"):
        run_page(text, tmp_path)


@pytest.mark.parametrize(
    "code", ["ng.cat(operands)", "ng.cat(operands, dim=1)", "cat(operands, *, dim=0)", "ng.dog()"]
)
def test_a_wrong_signature_is_noticed(code):
    check_signatures(
        "ng.cat(\n    operands, dim=0\n) -> ScaledTensor\nstack(operands, dim=0)  # new"
    )
    with pytest.raises(AssertionError):
        check_signatures(code)
