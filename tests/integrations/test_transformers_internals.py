"""Only `internals` uses transformers' submodules and private names, which often change."""

import ast
import re
from pathlib import Path

import pytest
import torch
import transformers
from support import ROOT

SOURCE = ROOT / "src" / "narrowgemm"
TREES = {file: ast.parse(file.read_text()) for file in SOURCE.rglob("*.py")}
# Those of torch's modules, of named tuples, and of accelerate's hooks.
OF_OTHERS = {*dir(torch.nn.Module()), "_asdict", "_replace", "_hf_hook", "_old_forward"}


def test_transformers_submodules_are_imported_in_one_file():
    importing = re.compile(r"^\s*(from|import) transformers\.", re.MULTILINE)
    assert [file.name for file in TREES if importing.search(file.read_text())] == ["internals.py"]


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name)
                | ast.ClassDef(name)
                | ast.Name(name, ast.Store())
                | ast.Attribute(ast.Name("self"), name, ast.Store())
            ):
                yield name


def private_names_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(_, name) | ast.Constant(str(name)) | ast.alias(name):
                if re.fullmatch(r"_[a-z]\w*", name):
                    yield name


@pytest.fixture(scope="module")
def theirs():
    """The private methods and attributes that transformers defines, and we do not."""
    defining = re.compile(rb"(?:def |self\.|\n    )(_[a-z]\w*)(?:\(| =|: )")
    files = Path(transformers.__file__).parent.rglob("model*.py")
    names = {name.decode() for file in files for name in defining.findall(file.read_bytes())}
    return names - OF_OTHERS - {name for tree in TREES.values() for name in defined_in(tree)}


@pytest.mark.parametrize(
    "source",
    ["experts._apply_gate(x)", "hasattr(experts, '_apply_gate')", "model._tied_weights_keys = {}"],
)
def test_the_search_finds_each_spelling(theirs, source):
    assert theirs.intersection(private_names_in(ast.parse(source)))


def test_no_other_module_names_anything_private_to_transformers(theirs):
    found = {file: theirs.intersection(private_names_in(tree)) for file, tree in TREES.items()}
    assert found.pop(SOURCE / "integrations" / "transformers" / "internals.py")
    assert not {file: names for file, names in found.items() if names}
