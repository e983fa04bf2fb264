"""Pins what programs may rely on. A line may be added to the list, and none may change or go.

Run this file to write the list again.
"""

import inspect
import re

import torch
import typer
from support import ROOT, assert_same, integers

import narrowgemm as ng
from narrowgemm.cli.app import app
from narrowgemm.dispatch import BACKEND_NAMES
from narrowgemm.formats.format import NAMED_FORMATS
from narrowgemm.nn.recipes.recipe import NAMED_RECIPES

PINNED = ROOT / "tests" / "public_interface.txt"


def signature(function):
    """Without annotations, whose spelling depends on Python's version."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def described(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from described(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("narrowgemm")]
        is_error = issubclass(value, Exception)
        yield f"{name}: {value.__base__.__name__}" if is_error else name + signature(value)
        members = {key for base in ours for key in (*vars(base), *inspect.get_annotations(base))}
        for member in sorted(key for key in members if not key.startswith("_")):
            method = getattr(value, member, None)
            yield f"{name}.{member}" + (signature(method) if inspect.isroutine(method) else "")
    else:
        yield name + signature(value)


def interface():
    yield from described("ng", ng)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"narrowgemm {name} {' '.join(each.opts)}" for each in command.params)
    yield from (f"backend {name}" for name in sorted(BACKEND_NAMES))
    yield from (f"format {name}: {each._spelling}" for name, each in NAMED_FORMATS.items())
    yield from (f"recipe {name}" for name in NAMED_RECIPES)


def test_names_signatures_and_flags():
    assert list(interface()) == PINNED.read_text().splitlines()


def test_an_operator_as_exported_programs_store_it():
    a, b = integers(torch.float32, 3, 32), integers("mxfp4", 4, 32)
    format = "('Format', 'e2m1:32:e8m0')"
    weights = f"('ScaledTensor', ('tensor',), ('tensor',), {format}, None, 'linear', ('int',))"
    epilogue = "('Epilogue', ('float',), ('float',), None, None, None, None, 'linear')"
    call = (
        f"('Call', ('tensor',), {weights}, None, None, None, {epilogue}, None, None, 'high', None)"
    )
    (result,) = torch.ops.narrowgemm.gemm(
        recipe=f"('tuple', ('tuple', {call}), 'one')",
        tensors=[a, b.data, b.scale],
        floats=[1.0, 0.0],
        ints=[0],
    )
    assert_same(result, ng.reference.gemm(a, b))


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()))
