"""Without a compiler, or anywhere to keep what it builds, a product still works."""

import sys

import pytest
import torch
from support import run_python

import narrowgemm as ng
from narrowgemm.hardware import toolchain
from narrowgemm.kernels.cpu import compiler as c_compiler

MULTIPLY = """
import sys
sys.modules.update(dict.fromkeys({hidden}))
import torch, narrowgemm as ng
a = torch.ones(1, 32, dtype=torch.bfloat16, device={device!r})
b = ng.quantize(a.expand(2, 32), "mxfp4")
print(ng.gemm(a, b).tolist(), ng.explain(a, b))
"""


def multiply(device, *hidden, **variables):
    printed = run_python(MULTIPLY.format(device=device, hidden=hidden), **variables)
    assert printed.startswith("[[32.0, 32.0]] ")
    return printed.split()[2], printed


def test_a_cpu_needs_no_compiler_at_all():
    kernel, plan = multiply("cpu", "triton", "cuda", CC="no-such-compiler")
    assert kernel == "eager.tiles" and "C compiler" in plan


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("hidden", "variables", "backend", "reason"),
    [
        (["cuda.bindings"], {}, "triton", "needs NVRTC"),
        (["triton"], {}, "cuda", "needs Triton"),
        ([], {"CC": "no-such-compiler"}, "cuda", "needs a C compiler"),
        (["triton", "cuda.bindings"], {}, "vendor", "needs NVRTC"),
    ],
    ids=["nvrtc", "triton", "cc", "both"],
)
def test_nor_does_a_gpu(hidden, variables, backend, reason):
    kernel, plan = multiply("cuda", *hidden, **variables)
    assert kernel.startswith(backend) and reason in plan


def test_bindings_without_their_library_are_no_nvrtc(monkeypatch):
    from cuda.bindings import nvrtc

    def missing():
        raise RuntimeError('Failure finding "libnvrtc.so"')

    assert toolchain.nvrtc_version()
    monkeypatch.setattr(nvrtc, "nvrtcVersion", missing)
    assert not toolchain.nvrtc_version()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert not toolchain.nvrtc_version()


def test_a_compiler_that_fails_says_what_to_do(monkeypatch):
    monkeypatch.setenv("CC", "false")
    with pytest.raises(ng.CompileError, match="variable CC"):
        c_compiler.load(("-DNEVER_BUILT",))


def test_nothing_needs_a_home_that_can_be_written(tmp_path):
    """A file stands in for it, since no permission stops root."""
    (home := tmp_path / "home").touch()
    unset = dict.fromkeys(("XDG_CACHE_HOME", "NARROWGEMM_CACHE_DIR"), "")
    code = MULTIPLY.format(device="cuda" if torch.cuda.is_available() else "cpu", hidden=())
    code += "import offline_triton; offline_triton.main('sm_90', 'route')"
    printed = run_python(code, HOME=str(home), TRITON_CACHE_DIR=str(home / "triton"), **unset)
    assert printed.startswith("[[32.0, 32.0]] c") and "\nroute," in printed
