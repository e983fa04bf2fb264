"""The text by which exported programs store an operator's arguments never changes."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import narrowgemm as ng
from narrowgemm.ops import flattening

# Prints each operator's spec, and a digest of eager, exported and backward results.
PROGRAM = """
import hashlib, torch, narrowgemm as ng

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trained = ng.nn.Linear(64, 64, recipe="fp8_delayed")
        self.packed = ng.nn.Linear(64, 64, weights="mxfp8", activations="mxfp8")

    def forward(self, x, experts, starts, gather, bias, out):
        x = self.packed(self.trained(x))
        gated = ng.Gated("silu", layout="interleaved", alpha=1.5, limit=7.0, up_offset=1)
        y = ng.grouped_gemm(
            x, experts, ng.Groups.from_starts(starts, 3), gather=gather, bias=bias,
            epilogue=ng.Epilogue(0.5, activation=gated), out_dtype=torch.float16,
            precision="exact", backend="eager",
        )
        ng.gemm(x.detach(), x.detach(), out=out)
        return y, ng.grouped_gemm([x], [x])[0], out

torch.manual_seed(0)
model, x = Model().eval(), torch.randn(3, 64, requires_grad=True)
experts = ng.quantize(torch.randn(2, 8, 64), "nvfp4")
given = x, experts, torch.tensor([0, 2]), torch.tensor([2, 0, 1]), torch.randn(8), torch.empty(3, 3)
program = torch.export.export(model, given)
for node in program.graph.nodes:
    if str(node.target).startswith("narrowgemm."):
        print(node.target, node.args[0])
results = [*model(*given), *model(*given), *program.module()(*given)]
results += torch.autograd.grad(results[3].sum() + results[4].sum(), x)
print(hashlib.sha256(repr([each.tolist() for each in results]).encode()).hexdigest())
"""
SOURCE = Path(ng.__file__).parents[1]


def output_of(source):
    environment = os.environ | {"PYTHONPATH": str(source)}
    command = [sys.executable, "-c", PROGRAM]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


@pytest.fixture(scope="module")
def output():
    return output_of(SOURCE)


def test_specs_are_written_as_the_first_release_wrote_them(output):
    assert output[:-1] == Path(__file__).with_name("specs_v1.txt").read_text().splitlines()


def test_nothing_depends_on_the_order_of_a_calls_fields(output, tmp_path):
    shutil.copytree(SOURCE, tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__"))
    path = tmp_path / "src/narrowgemm/operands/call.py"
    text = path.read_text()
    (fields,) = re.findall(r"^    b: Operand\n((?:    \w+: .* = .*\n){8,})", text, re.MULTILINE)
    path.write_text(text.replace(fields, "".join(reversed(fields.splitlines(keepends=True)))))
    assert output_of(tmp_path / "src") == output


def test_each_field_of_each_class_has_a_slot():
    """A new field needs a new version of its class's record."""
    newest = {record.kind: record for record in flattening.RECORDS.values()}
    del newest[ng.Format]  # stored as one string
    for kind, record in newest.items():
        fields = getattr(kind, "_fields", None) or [each.name for each in dataclasses.fields(kind)]
        assert sorted(record.slots) == sorted(fields)


def test_a_record_from_a_later_release_is_named():
    with pytest.raises(ng.UnsupportedError, match="'Call/9' record, so a later release"):
        torch.ops.narrowgemm.gemm("('tuple', ('Call/9', ('tensor',)))", [torch.ones(1)], [], [])


@pytest.mark.parametrize(
    "name",
    [
        *("gemm", "gemm_gradients", "quantize", "route", "combine", "combine_gradients"),
        *("recipe_product", "recipe_gradients"),
    ],
)
def test_schemas(name):
    assert ng.nn.Recipe  # importing it registers the last two
    assert str(getattr(torch.ops.narrowgemm, name).default._schema) == (
        f"narrowgemm::{name}(str recipe, Tensor[] tensors, float[] floats, SymInt[] ints)"
        " -> Tensor[]"
    )
