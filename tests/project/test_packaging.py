"""What a wheel holds, and what importing it costs. `make install-check` installs and runs one."""

import zipfile

import pytest
from support import ROOT, run_python


def test_a_wheel_holds_every_file_of_the_package(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    files = [path for path in (ROOT / "src").rglob("*.*") if "__pycache__" not in path.parts]
    assert packed == {path.relative_to(ROOT / "src").as_posix() for path in files}
    assert {"narrowgemm/py.typed", "narrowgemm/kernels/cuda/source/wgmma.cu"} < packed


def test_importing_and_choosing_load_little_and_start_no_context():
    code = """
import os, sys, torch
before = set(sys.modules)
import narrowgemm as ng
x = torch.empty(8, 64, dtype=torch.bfloat16, device="meta")
for format, bytes in (("mxfp4", 32), ("mxfp8", 64)):
    parts = [x.new_empty(8, size, dtype=torch.uint8) for size in (bytes, 2)]
    ng.explain(x, ng.ScaledTensor(*parts, format), target=ng.Target("sm_90"))
heavy = {"triton", "cuda.bindings", "torch._dynamo", "transformers", "typer", "narrowgemm.nn"}
print(sorted((set(sys.modules) - before) & heavy))
print(torch.cuda.is_initialized(), flush=True)
if not os.fork():
    os._exit(int(ng.gemm(torch.ones(1, 4), torch.ones(1, 4)).item()))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python(code).split() == ["[]", "False", "4"]
