"""torch's private names live in one module, and those that only buy speed may be missing."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import narrowgemm

SOURCE = Path(narrowgemm.__file__).parents[1]
# What a subclass of Module or ParallelStyle has to override, or to reach, to do its job.
PROTECTED = {
    "_apply",
    "_buffers",
    "_load_from_state_dict",
    "_modules",
    "_non_persistent_buffers_set",
    "_parameters",
    "_save_to_state_dict",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


# Private attributes of torch's objects, which the source may reach through any variable.
MEMBERS = {
    name
    for instance in (torch.ones(1), torch.nn.Module(), torch.ops.aten.add.Tensor)
    for name in dir(instance)
    if is_private(name)
} - PROTECTED


def private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    from_torch, found = set(), set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                path = (prefix + alias.name).split(".")
                if path[0] == "torch":
                    from_torch.add(alias.asname or alias.name.partition(".")[0])
                    found.update(filter(is_private, path))
    for node in nodes:
        match node:
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "setattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]
            ) if is_private(name):
                root = ast.unparse(owner).partition(".")[0]
                is_own = ast.unparse(owner) == "self" and "_hooks" not in name
                if root in from_torch or (name in MEMBERS and not is_own):
                    found.add(name)
    return found


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import torch\ntorch._C._is_tracing()", {"_C", "_is_tracing"}),
        ("import torch.utils._pytree as pytree", {"_pytree"}),
        ("from torch._dynamo import disable", {"_dynamo"}),
        ("from torch import _scaled_mm", {"_scaled_mm"}),
        ("from torch.autograd import forward_ad as ad\nad._current_level", {"_current_level"}),
        ("import torch\ntorch.ops.aten._unsafe_view.default", {"_unsafe_view"}),
        ("import torch\ngetattr(torch, '_scaled_mm')", {"_scaled_mm"}),
        ("weight._version, layer._forward_hooks", {"_version", "_forward_hooks"}),
        ("import torch\ntorch.__version__, call._replace(), self._parameters", set()),
    ],
)
def test_the_search_finds_each_spelling(source, names):
    assert private_names(source) == names


def test_no_other_module_names_anything_private_to_torch():
    found = {
        str(path.relative_to(SOURCE)): names
        for path in SOURCE.rglob("*.py")
        if (names := private_names(path.read_text()))
    }
    assert found.pop("narrowgemm/torch_internals.py")
    assert not found


PROGRAM = """
import sys, torch
if sys.argv[1] == "without":
    guards = torch._C._dynamo.guards
    del guards.TensorGuards, guards._empty_strided_cpu, torch._C._is_any_autocast_enabled
import narrowgemm as ng
from narrowgemm import torch_internals

assert (torch_internals.tensor_guard([torch.ones(1)]) is None) == (sys.argv[1] == "without")
torch.manual_seed(0)
weight = ng.quantize(torch.randn(8, 64), "mxfp4")
layer = ng.nn.Linear.from_weight(weight)
for rows in (2, 2, 3, 2):
    x = torch.randn(rows, 64)
    print(ng.gemm(x, weight).tolist(), layer(x).tolist())
    ng.gemm(x.requires_grad_(), weight).sum().backward()
    with torch.autocast("cpu"):
        print(x.grad.tolist(), layer(x.detach()).dtype)
"""


def test_without_the_names_that_only_buy_speed_the_results_are_the_same():
    def output(which):
        environment = os.environ | {"PYTHONPATH": str(SOURCE)}
        command = [sys.executable, "-c", PROGRAM, which]
        return subprocess.check_output(command, env=environment, text=True)

    assert output("without") == output("with") != ""
