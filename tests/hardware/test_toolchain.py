"""A compiler that is installed but cannot serve leads to another backend, with the reason."""

import dataclasses
import re
import subprocess
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from cuda.bindings import driver, nvrtc
from support import BF16, FP32, Site, assert_same, integers, meta, plan, run_python

import narrowgemm as ng
from narrowgemm.backends import cuda
from narrowgemm.hardware import target as targets
from narrowgemm.hardware import toolchain
from narrowgemm.kernels.cuda import compiler
from narrowgemm.operands.call import Call, check
from narrowgemm.ops import execution
from narrowgemm.ops.planning import forms_of

PTXAS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "ptxas-blackwell"


@pytest.fixture
def read_card(monkeypatch):
    """`Target.of` on a machine with this card, and a driver for this CUDA."""

    def read(major=9, minor=0, cuda=99000):
        card = SimpleNamespace(major=major, minor=minor, multi_processor_count=100)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (0, cuda))
        monkeypatch.setattr(targets, "_read", getattr(targets._read, "__wrapped__", targets._read))
        return ng.Target.of("cuda:0")

    return read


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(toolchain, "is_windows", lambda: True)


def program(path, body=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_a_sound_machine_has_no_obstacle(read_card):
    target = read_card()
    assert target.obstacles == {} and plan(BF16, "nvfp4", 1, target).backend == "cuda"
    assert hash(target) == hash(read_card())


def test_a_driver_older_than_nvrtc(read_card, monkeypatch):
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, 13, 1))
    chosen = plan(BF16, "nvfp4", 1, read_card(cuda=12080))
    assert chosen.kernel == "triton.portable"
    for kernel in ("cuda.mma", "cuda.wgmma"):
        assert re.search("NVRTC 13.1 .* driver is for CUDA 12.8", chosen.rejected[kernel])
    assert plan(BF16, "nvfp4", 1, read_card(cuda=13000)).backend == "cuda"


def test_a_driver_older_than_tritons_ptxas(read_card):
    chosen = plan(BF16, "nvfp4", 1, read_card(12, 0, cuda=11080))
    assert chosen.kernel == "vendor.widen"
    assert re.search("ptxas .* driver is for CUDA 11.8", chosen.rejected["triton.portable"])


def test_python_without_its_headers(read_card, monkeypatch, tmp_path):
    paths = sysconfig.get_paths() | {"include": str(tmp_path)}
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: paths)
    monkeypatch.delenv("CPATH", raising=False)
    target = read_card()
    chosen = plan("mxfp6_e2m3", "mxfp4", 16, target)
    assert chosen.backend != "triton" and "needs Python.h" in chosen.rejected["triton.portable"]
    assert not targets.runs_triton(torch.device("cuda:0"))
    with pytest.raises(ng.UnsupportedError, match="python3-dev"):
        plan(BF16, "nvfp4", 1, target, backend="triton")


@pytest.mark.parametrize(
    ("command", "reason"), [("false", "and false fails"), ("env gcc", "without options")]
)
def test_a_c_compiler_that_triton_cannot_use(command, reason, read_card, monkeypatch):
    monkeypatch.setenv("CC", command)
    assert reason in plan(BF16, "nvfp4", 1, read_card()).rejected["triton.portable"]


def test_a_c_compiler_without_the_c_librarys_headers(read_card, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", program(tmp_path / "bare", 'exec gcc -nostdinc "$@"'))
    assert "stdlib.h" in plan(BF16, "nvfp4", 1, read_card()).rejected["triton.portable"]


def test_on_windows_triton_brings_its_own_compiler(windows, read_card, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    target = read_card()
    assert "cc" not in target.compilers
    assert plan(BF16, "nvfp4", 1, target, backend="triton").kernel == "triton.portable"


@pytest.mark.parametrize(
    ("name", "spelling", "options"),
    [
        (r"C:\msys\gcc", "{} -O1", ["-O1"]),
        (r"C:\Program Files\gcc", "{}", []),
        (r"C:\Program Files\gcc", '"{}" -O1', ["-O1"]),
    ],
)
def test_on_windows_cc_keeps_its_backslashes(
    name, spelling, options, windows, tmp_path, monkeypatch
):
    path = program(tmp_path / name)
    monkeypatch.setenv("CC", spelling.format(path))
    assert toolchain.c_compiler() == [path, *options]


def test_msvc_in_cc_is_left_to_triton(windows, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", program(tmp_path / r"VC\bin\cl.exe"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert toolchain.c_compiler() == []
    gcc = program(tmp_path / "gcc")
    assert toolchain.c_compiler() == [gcc]


def test_an_unclosed_quote_in_cc_names_no_compiler(monkeypatch):
    monkeypatch.setenv("CC", '"gcc')
    assert toolchain.c_compiler() == []


def test_obstacles_are_checked():
    with pytest.raises(ValueError, match="a key of obstacles is 'nvcc'"):
        ng.Target("sm_90", obstacles={"nvcc": "too old"})
    with pytest.raises(TypeError, match="obstacles is a list"):
        ng.Target("sm_90", obstacles=["nvrtc"])


def mma_variant(arch):
    call, kernel = Call(meta(BF16, 1, 4096), meta("nvfp4", 4096, 4096)), cuda.KERNELS[0]
    problem = forms_of(call, check(call)).plain
    return kernel.tile(problem, ng.Target(arch)).variant([problem], arch, False)


@pytest.mark.parametrize(("arch", "overlaps"), [("sm_89", False), ("sm_120", True)])
def test_a_card_that_nvrtc_does_not_know_gets_ptx_that_assembles(
    arch, overlaps, tmp_path, monkeypatch
):
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [80, 90]))
    ptx = compiler.build(mma_variant(arch)).image.rstrip(b"\0")
    assert (b"griddepcontrol" in ptx) == overlaps
    # The driver of such a card is newer than NVRTC, but Triton's ptxas may be a little older.
    (tmp_path / "mma.ptx").write_bytes(re.sub(rb"\.version \S+", b".version 8.8", ptx))
    command = [PTXAS, f"-arch={arch}", tmp_path / "mma.ptx", "-o", tmp_path / "mma.cubin"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "mma.cubin").read_bytes().startswith(b"\x7fELF")


def test_the_cache_tells_the_compilers_options_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("NARROWGEMM_CACHE_DIR", str(tmp_path))
    variant = mma_variant("sm_120")
    assert compiler.image_of(variant).startswith(b"\x7fELF")
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [80, 90]))
    assert b".target sm_90" in compiler.image_of(variant)


@pytest.mark.hopper
def test_the_driver_runs_that_ptx(monkeypatch):
    card = dataclasses.replace(ng.Target.of("cuda"), arch="sm_990")
    monkeypatch.setattr(ng.Target, "of", staticmethod(lambda device: card))
    monkeypatch.setattr(execution, "_plans", {})
    a, b = integers(BF16, 3, 512), integers("nvfp4", 64, 512)
    result = Site("cuda.mma", "cuda").gemm(a, b, out_dtype=FP32)
    assert_same(result, ng.reference.gemm(a, b))


@pytest.mark.gpu
def test_this_machines_driver_is_read_and_serves():
    assert toolchain._driver_version() >= (12, 0) and ng.Target.of("cuda").obstacles == {}


WITHOUT_HEADERS = """
import sysconfig, torch, narrowgemm as ng
paths = sysconfig.get_paths() | {"include": "/no/such/folder"}
sysconfig.get_paths = lambda *_, **__: paths
a = ng.quantize(torch.ones(1, 32, device="cuda"), "mxfp6_e2m3")
print(ng.gemm(a, a).item(), ng.explain(a, a).rejected["triton.portable"])
"""


@pytest.mark.gpu
def test_a_product_runs_without_pythons_headers(tmp_path):
    printed = run_python(WITHOUT_HEADERS, TRITON_CACHE_DIR=str(tmp_path), CPATH="")
    assert printed.startswith("32.0 needs Python.h")
