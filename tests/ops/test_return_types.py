"""What a type checker makes of the products."""

import os
import subprocess
import sys

import pytest
from support import ROOT

PROGRAM = """
from collections.abc import Sequence
from typing import assert_type

import torch
from torch import Tensor

import narrowgemm as ng


def use(x: Tensor, w: ng.ScaledTensor, groups: ng.Groups, epilogue: ng.Epilogue) -> None:
    assert_type(ng.gemm(x, w, bias=x, precision="exact"), Tensor)
    assert_type(ng.gemm(x, w, epilogue=epilogue, out_dtype=torch.float32), Tensor)
    assert_type(ng.gemm(x, w, epilogue=epilogue), Tensor | ng.ScaledTensor)
    assert_type(ng.grouped_gemm(x, w, groups, gather=x), Tensor)
    assert_type(ng.grouped_gemm(x, w, groups, epilogue=epilogue), Tensor | ng.ScaledTensor)
    assert_type(ng.grouped_gemm([x], [w], bias=[x]), list[Tensor])
    assert_type(ng.grouped_gemm([x], [w], epilogue=epilogue), Sequence[Tensor | ng.ScaledTensor])
    assert_type(ng.moe(x, w, w, x, x), Tensor)
    assert_type(ng.quantize(x, "nvfp4"), ng.ScaledTensor)
    assert_type(ng.explain(x, w), ng.Plan)
    assert_type(ng.compat.scaled_mm(x, x, x, x), Tensor)
    # Each of these must be an error, or its comment is reported as unused.
    ng.grouped_gemm(x, w)  # type: ignore[call-overload]
    ng.gemm(x, w, precison="exact")  # type: ignore[call-overload]
"""


def test_mypy_infers_each_result(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "uses.py").write_text(PROGRAM)
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "uses.py"],
        cwd=ROOT,
        env=os.environ | {"MYPYPATH": str(ROOT / "src")},
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
