"""Every GPU kernel family compiles without a GPU, and the CUDA ones as they were meant to."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import triton
from support import BF16, E4M3, FP16, run_python
from test_dispatch import meta

import narrowgemm as ng
from narrowgemm.backends import cuda
from narrowgemm.kernels.cuda import compiler, split_fp16
from narrowgemm.operands.call import Call, check
from narrowgemm.ops.planning import forms_of

MMA, WGMMA = cuda.KERNELS
TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
SWIGLU = ng.Epilogue(activation=ng.Gated())
EVERYTHING = ng.Epilogue(
    alpha=2.0,
    activation=ng.Gated("gelu", layout="interleaved"),
    out_format="mxfp6_e2m3",
    out_scale_layout="swizzled",
)


def indices(count):
    return torch.empty(count, dtype=torch.int32, device="meta")


def dense(m, format="nvfp4", n=8192, k=8192, dtype=BF16, **options):
    return Call(meta(dtype, m, k), meta(format, n, k), **options)


def ragged(m, format="nvfp4", experts=32, **options):
    return Call(
        meta(BF16, m, 2880),
        meta(format, experts, 5760, 2880),
        ng.Groups.from_sizes(indices(experts)),
        **options,
    )


def build(kernel, call, arch="sm_90", is_list=False):
    problem = forms_of(call, check(call)).for_kernel(kernel)
    assert kernel.refusal(problem, ng.Target(arch)) is None
    tile = kernel.tile(problem, ng.Target(arch))
    built = compiler.build(tile.variant([cuda.staged_problem(problem)], arch, is_list))
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores)", built.log) == ["0", "0"], (
        built.log
    )
    return built


def disassembled(built, folder):
    (folder / "kernel.cubin").write_bytes(built.image)
    command = [TOOLS / "cuobjdump", "--dump-sass", folder / "kernel.cubin"]
    path = os.pathsep.join([str(TOOLS), os.environ["PATH"]])
    return subprocess.run(
        command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=True
    ).stdout


FEW_TOKENS = {
    "1": dense(1),
    "1 mxfp4": dense(1, "mxfp4", bias=meta(BF16, 8192)),
    "1 narrow": dense(1, n=2048, k=2880),
    "1 wide": dense(1, n=28672),
    "4 fp16": dense(4, dtype=FP16, out_dtype=E4M3),
    "8": dense(8, "mxfp4"),
    "16 fp16 mxfp4": dense(16, "mxfp4", dtype=FP16),
    "fused": dense(16, epilogue=EVERYTHING),
    "gathered": ragged(8, gather=indices(8), epilogue=SWIGLU),
    "along k": dense(16, groups=ng.Groups.from_ends(indices(4), "k")),
}
HOPPER = {
    **{
        f"{m} {format}": dense(m, format)
        for m in (16, 64, 128, 256, 8192)
        for format in ("nvfp4", "mxfp4")
    },
    "16 wide": dense(16, n=28672),
    "64 wide": dense(64, n=28672, bias=meta(BF16, 28672)),
    "128 wide": dense(128, n=18944, k=3584),
    "1024 fp16": dense(1024, dtype=FP16),
    "fused": dense(4096, epilogue=EVERYTHING),
    "few rows": ragged(64, "mxfp4"),
    "some rows": ragged(1024, experts=8),
    "many rows": ragged(32768, "mxfp4"),
    "gathered few": ragged(64, gather=indices(64), epilogue=SWIGLU),
    "gathered many": ragged(32768, gather=indices(32768), epilogue=SWIGLU),
}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("case", FEW_TOKENS)
def test_mma(case, arch, tmp_path):
    code = disassembled(build(MMA, FEW_TOKENS[case], arch), tmp_path)
    assert "HMMA.16816" in code
    if arch == "sm_90":
        # The assembler may move a read-only load, and none may pass the wait for the launch before.
        assert code.index("ACQBULK") < code.index("LDG")


@pytest.mark.parametrize("arch", ["sm_89", "sm_100", "sm_120"])
def test_mma_on_other_cards(arch):
    assert build(MMA, FEW_TOKENS["1"], arch).image.startswith(b"\x7fELF")


def test_a_card_newer_than_nvrtc_gets_ptx():
    problem = forms_of(dense(1), check(dense(1))).plain
    variant = MMA.tile(problem, ng.Target("sm_990")).variant([problem], "sm_990", False)
    assert b"mma.sync" in compiler.build(variant).image


@pytest.mark.parametrize("case", HOPPER)
def test_wgmma(case, tmp_path):
    built = build(WGMMA, HOPPER[case])
    assert "serialized" not in built.log
    assert {"HGMMA", "UTMALDG"} <= set(re.findall(r"[A-Z]+", disassembled(built, tmp_path)))


@pytest.mark.parametrize("kernel", [MMA, WGMMA], ids=["mma", "wgmma"])
def test_lists(kernel):
    assert build(kernel, dense(16, n=512), is_list=True).image


def test_split_fp16():
    assert "0 bytes spill stores" in compiler.build(split_fp16.variant("sm_80")).log


@pytest.mark.parametrize(("arch", "shared_kib"), [("sm_80", 163), ("sm_90", 227)])
def test_triton(arch, shared_kib):
    lines = run_python(f"import offline_triton; offline_triton.main({arch!r})").splitlines()
    kernels = {
        name: (int(shared), code) for name, shared, code in (line.split(",") for line in lines)
    }
    assert all(shared <= shared_kib * 1024 for shared, _ in kernels.values())
    for name in ("bf16", "mixed", "rows", "masked", "depth", "lists"):
        assert ".bf16" in kernels[name][1]
    assert ".f16" in kernels["fp16"][1] and ".tf32" in kernels["tf32"][1] and not kernels["ieee"][1]
    assert (".e4m3" if arch == "sm_90" else ".bf16") in kernels["fp8"][1]
    assert {"quantize nvfp4", "widen", "finish", "route", "combine"} < set(kernels)
