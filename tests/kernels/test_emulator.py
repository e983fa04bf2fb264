"""The CUDA kernels in the emulator: cases of each main loop, and faults that it must catch."""

import runpy

import emulator
import pytest
import torch
from support import BF16, FP16, FP32, ROOT, Site, assert_same, integers, ints

import narrowgemm as ng
from narrowgemm.kernels.cuda import compiler

pytestmark = pytest.mark.emulated
LOOP = "wgmma_loop_decoded.cuh"


def check(kernel, first=BF16, second="nvfp4", m=20, precision="high"):
    k = 1344 if "fp6" in second else 1312  # rows must be a multiple of 16 bytes long
    a, b = integers(first, m, k), integers(second, 2, 136, k)
    groups = ng.Groups.from_sizes(ints(m // 3, m // 2))
    result = Site(kernel, "cpu").grouped_gemm(a, b, groups, precision=precision, out_dtype=BF16)
    assert_same(result, ng.reference.grouped_gemm(a, b, groups, out_dtype=BF16))


@pytest.mark.parametrize("kernel", ["cuda.wgmma", "cuda.wgmma_pingpong", "cuda.multistage"])
@pytest.mark.parametrize(
    ("first", "second", "precision"),
    [
        (BF16, "nvfp4", "high"),
        (BF16, "fp8_128x128", "high"),
        (FP16, "mxfp6_e3m2", "high"),
        ("fp8_1x128", "fp8_128x128", "high"),
        ("mxfp8", "mxfp4", "fast"),
    ],
    ids=["dequantized", "wide scales", "relative scales", "stored", "rebased"],
)
def test_main_loops(kernel, first, second, precision):
    check(kernel, first, second, 150, precision)


def test_split_k_over_a_cluster():
    a, b = integers(BF16, 9, 4096), integers("mxfp4", 60, 4096)
    assert "split_k=3" in ng.explain(a, b, target=emulator.TARGET).details
    assert_same(Site("cuda.wgmma", "cpu").gemm(a, b, out_dtype=FP32), ng.reference.gemm(a, b))


def test_the_sweep_of_tiles_times_each_and_marks_the_choice():
    sweep = runpy.run_path(str(ROOT / "tools" / "sweep_tiles.py"))["sweep"]
    with emulator.emulating():
        lines = list(sweep("mxfp8,mxfp8,3,8,64,fast", torch.device("cpu"), emulator.TARGET))
    assert sorted("*" in line for line in lines) == [False, True]


@pytest.mark.parametrize(
    ("kernel", "file", "right", "wrong", "complaint"),
    [
        ("cuda.mma", "mma.cu", "quad), args.n - 1)", "quad), args.n)", "out of bounds"),
        ("cuda.mma", "scheduler.cuh", "&& HAS_GROUPS) wait", "&& false) wait", "previous kernel"),
        ("cuda.wgmma", LOOP, "  release_tokens(to_release);\n", "", "deadlocked"),
        ("cuda.wgmma", LOOP, "wgmma_wait<1>", "wgmma_wait<2>", "wgmma in flight"),
    ],
    ids=["bounds", "launch order", "deadlock", "early release"],
)
def test_it_catches(kernel, file, right, wrong, complaint, monkeypatch):
    sources = compiler._sources()
    assert sources[file].count(right) == 1
    monkeypatch.setitem(sources, file, sources[file].replace(right, wrong))
    monkeypatch.setattr(emulator, "_program", emulator._program.__wrapped__)
    with pytest.raises(emulator.Fault, match=complaint):
        check(kernel, m=20 if kernel == "cuda.mma" else 600)


def test_a_stage_that_is_read_before_its_copies_land_gives_a_wrong_result(monkeypatch):
    sources = compiler._sources()
    early = sources["multistage.cu"].replace("<STAGES - 2>", "<STAGES - 1>")
    monkeypatch.setitem(sources, "multistage.cu", early)
    monkeypatch.setattr(emulator, "_program", emulator._program.__wrapped__)
    with pytest.raises(AssertionError, match="not equal"):
        check("cuda.multistage")


@pytest.mark.parametrize("kernel", ["cuda.mma", "cuda.multistage", "cuda.wgmma"])
@pytest.mark.parametrize("weights", ["nvfp4", "mxfp4"])
def test_a_repeated_layer_is_launched_from_each_calls_own_addresses(kernel, weights):
    with emulator.emulating():
        for _ in range(2):
            a, b, bias = integers(BF16, 3, 512), integers(weights, 16, 512), integers(FP32, 16)
            y = ng.gemm(a, b, bias=bias, out_dtype=FP32, backend=kernel)
            assert_same(y, ng.reference.gemm(a, b, bias=bias))
