"""What we hand to torch's kernels is what they can read, on every architecture that has them.

The kernels are modelled on a CPU, with the checks and the blind spots that torch's source gives
them: ScaledBlas.cpp, ScaledBlasUtils.cpp, RowwiseScaledMM.cu, CUDABlas.cpp and MSLK's f4f4bf16.cu.
"""

import dataclasses
import itertools
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import BF16, E4M3, FP16, FP32, WIDEN, assert_same, gaussian, integers, meta, on, plan
from torch.backends.cuda import matmul, preferred_blas_library

import narrowgemm as ng
from narrowgemm import torch_internals
from narrowgemm.backends.vendor import rebased, switches, widen
from narrowgemm.ops import execution

FP4 = torch.float4_e2m1fn_x2
E5M2_BLOCKS = ng.Format("e5m2", 128, "fp32")


def check_matrices(a, b, out):
    """cuBLASLt and CUTLASS get each row stride as it is, even where there is only one row."""
    for matrix in (a, b.T, out):
        size = matrix.element_size()
        assert matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1]
        assert matrix.data_ptr() % 16 == 0 and matrix.stride(0) * size % 16 == 0
    assert out.stride(0) == out.shape[1]


def scaled_mm(arch, a, b, a_scale, b_scale, *, out_dtype, out):
    check_matrices(a, b, out)
    assert a_scale.data_ptr() % 16 == 0 and b_scale.data_ptr() % 16 == 0
    if b_scale.numel() > 1:
        assert (a_scale.shape, b_scale.shape) == ((len(a), 1), (1, b.shape[1]))
        assert a_scale.stride(0) == b_scale.stride(1) == 1
        assert (b.dtype, out_dtype) == (E4M3, BF16)
        if arch == "sm_89":  # unchecked: this kernel takes K as the row stride
            k = a.shape[1]
            a, b = a.as_strided(a.shape, (k, 1)), b.as_strided(b.shape, (1, k))
    return out.copy_(a.double() @ b.double() * a_scale * b_scale)


def dequantized(codes, scale, scaling, swizzle):
    is_fp4 = codes.dtype == FP4
    assert is_fp4 or codes.dtype == E4M3
    x = (ng.decode(codes.view(torch.uint8), "e2m1") if is_fp4 else codes).double()
    (rows, k), kind = x.shape, F.ScalingType(scaling[0]).name
    (scale,), block = scale, int(kind.rpartition("x")[2])
    assert scale.data_ptr() % 16 == 0
    if kind == "BlockWise1x128":
        assert scale.shape == (rows, k // 128) and scale.stride() == (1, rows) and rows % 4 == 0
    elif kind == "BlockWise128x128":
        padded = -(-k // 512) * 4
        assert scale.shape == (padded, rows // 128) and scale.stride() == (1, padded)
        scale = scale[: k // 128].T.repeat_interleave(128, 0)
    elif swizzle == [F.SwizzleType.SWIZZLE_32_4_4.value]:
        assert scale.is_contiguous() and scale.numel() == -(-rows // 128) * 128 * k // block
        tiles = scale.float().view(-1, k // block // 4, 32, 4, 4).permute(0, 3, 2, 1, 4)
        scale = tiles.reshape(-1, k // block)[:rows]
    else:
        assert scale.is_contiguous() and rows % 32 == 0
    return x * scale.double().reshape(rows, -1).repeat_interleave(block, 1)


def scaled_mm_v2(arch, a, b, *scales_bias_and_dtype, out):
    *scales, _, dtype = scales_bias_and_dtype
    check_matrices(a, b, out)
    if arch.startswith("sm_") and (a.dtype, scales[0][0].dtype) == (FP4, torch.float8_e8m0fnu):
        assert a.is_contiguous() and b.T.is_contiguous() and dtype == BF16
    return out.copy_(dequantized(a, *scales[:3]) @ dequantized(b.T, *scales[3:]).T)


def mm(a, b, *, out_dtype, out):
    """Refuses what torch does, and so that a test can see them, the other switches too."""
    assert out_dtype == FP32 and switch_settings() == DEFAULTS
    return out.copy_(a.double() @ b.double())


@pytest.fixture
def pose_as(monkeypatch):
    def operator(kernel, arch):
        def default(a, b, *arguments, **options):
            dtype = options.get("out_dtype") or arguments[-1]
            out = torch.empty(len(a), b.shape[1], dtype=dtype)
            return kernel(arch, a, b, *arguments, **options, out=out)

        return SimpleNamespace(default=default, out=lambda *x, **named: kernel(arch, *x, **named))

    def pose(arch):
        target = dataclasses.replace(ng.Target.of("cpu"), arch=arch, mslk=True)
        monkeypatch.setattr(ng.Target, "of", staticmethod(lambda device: target))
        monkeypatch.setattr(execution, "_plans", {})
        monkeypatch.setattr(torch_internals, "aten_scaled_mm", operator(scaled_mm, arch))
        monkeypatch.setattr(torch_internals, "aten_scaled_mm_v2", operator(scaled_mm_v2, arch))
        monkeypatch.setattr(torch, "mm", mm)

    return pose


def operands(kind, rows, k=512):
    """Whole, narrowed along K from either end, and cut from a taller one."""
    wide, tall = integers(kind, rows, 2 * k), integers(kind, rows + 128, k)
    return integers(kind, rows, k), wide.narrow(1, 0, k), wide.narrow(1, k, k), tall[128:]


def outs(m, n):
    yield None
    yield torch.empty(m, n + 8, dtype=BF16)[:, :n]
    yield torch.empty(m, n + 3, dtype=BF16)[:, :n]
    yield torch.empty(m * n + 1, dtype=BF16)[1:].view(m, n)
    yield torch.empty(n, m, dtype=BF16).T


@pytest.mark.parametrize("m", [1, 36])
@pytest.mark.parametrize(
    ("arch", "kernel", "first", "second"),
    [
        *[(arch, "fp8", "fp8_row", "fp8_row") for arch in ("sm_89", "sm_90", "sm_120", "gfx950")],
        ("sm_89", "fp8", E4M3, "fp8_row"),
        ("sm_89", "fp8", "fp8_tensor", "fp8_tensor"),
        ("sm_89", "rebased", "mxfp8", "mxfp4"),
        ("sm_90", "fp8_blocks", "fp8_1x128", "fp8_128x128"),
        ("sm_90", "fp8_blocks", "fp8_1x128", "fp8_1x128"),
        *[("sm_100", "block_scaled", name, name) for name in ("mxfp4", "mxfp8", "nvfp4")],
        *[("gfx950", "block_scaled", name, name) for name in ("mxfp4", "mxfp8")],
        ("sm_80", "widen", FP16, "fp8_row"),
    ],
    ids=str,
)
def test_any_view_is_multiplied_rightly_or_refused(arch, kernel, first, second, m, pose_as):
    pose_as(arch)
    served, options = [], {"backend": f"vendor.{kernel}", "precision": "fast", "out_dtype": BF16}
    views = itertools.product(enumerate(operands(first, m)), enumerate(operands(second, 128)))
    for (i, a), (j, b) in views:
        expected = ng.reference.gemm(a, b, out_dtype=BF16)
        for out in outs(m, 128) if i == j else [None]:
            try:
                result = ng.gemm(a, b, out=out, **options)
            except ng.UnsupportedError:
                continue
            assert_same(result, expected)
            served.append((i, j))
    assert {(0, 0), (3, 3)} <= set(served)


@pytest.mark.parametrize("m", [1, 36])
@pytest.mark.parametrize(
    ("kernel", "module", "kinds"),
    [("rebased", rebased, ("mxfp8", "mxfp4")), ("widen", widen, (BF16, "mxfp4"))],
    ids=["rebased", "widen"],
)
def test_so_is_each_piece_of_the_weights(kernel, module, kinds, m, pose_as, monkeypatch):
    pose_as("sm_89")
    monkeypatch.setattr(module, "PIECE_BYTES", 1)
    a, b = operands(kinds[0], m, 128)[2], operands(kinds[1], 528, 128)[2]
    for out in outs(m, 528):
        result = ng.gemm(a, b, out=out, backend=f"vendor.{kernel}", precision="fast")
        assert_same(result, ng.reference.gemm(a, b, out_dtype=BF16))


@pytest.mark.parametrize("narrowed", ["a", "b"])
@pytest.mark.parametrize(
    ("arch", "format", "kernel", "is_refused"),
    [
        ("sm_89", "fp8_row", "vendor.fp8", True),
        ("sm_89", "fp8_tensor", "vendor.fp8", False),
        ("sm_90", "fp8_row", "vendor.fp8", False),
        ("sm_100", "mxfp4", "vendor.block_scaled", True),
        ("sm_103", "mxfp4", "vendor.block_scaled", True),
        ("sm_100", "mxfp8", "vendor.block_scaled", False),
    ],
)
def test_explain_shows_the_stride_rule(arch, format, kernel, is_refused, narrowed):
    whole = {name: meta(format, 4096, 4096) for name in "ab"}
    cut = whole | {narrowed: meta(format, 4096, 8192).narrow(1, 0, 4096)}
    options = {"target": ng.Target(arch), "precision": "fast"}
    assert ng.explain(**whole, **options).kernel == kernel
    reason = ng.explain(**cut, **options).rejected.get(kernel, "")
    assert (f"takes K as the row stride, and {narrowed}'s" in reason) == is_refused


def test_strides_must_fit_32_bits():
    a, b = meta(E4M3, 512, 2**31)[:, :512], meta(E4M3, 512, 512)
    rejected = ng.explain(a, b, target=ng.Target("sm_89")).rejected
    assert "32 bits" in rejected["vendor.fp8"] and "32 bits" in rejected["vendor.widen"]


@pytest.mark.parametrize(
    ("arch", "kernel", "first", "second"),
    [
        ("sm_120", "vendor.block_scaled", "mxfp8_e5m2", "mxfp8"),
        ("gfx950", "vendor.block_scaled", "mxfp8", "mxfp8_e5m2"),
        ("sm_90", "vendor.fp8_blocks", E5M2_BLOCKS, "fp8_1x128"),
    ],
    ids=str,
)
def test_torch_takes_no_e5m2_under_block_scales(arch, kernel, first, second):
    assert "only as E4M3" in plan(first, second, 4096, ng.Target(arch)).rejected[kernel]


def test_windows_has_none_of_torchs_cutlass_kernels():
    def answer(feature, arch, **versions):
        return ng.supports(f"torch.{feature}", ng.Target(arch, windows=True, **versions))

    assert "Windows" in answer("scaled_mm.fp8_row", "sm_89").reason
    assert not answer("scaled_mm.fp8_row", "sm_120") and not answer("scaled_mm.mxfp4", "sm_100")
    assert not answer("scaled_grouped_mm.fp8_row", "sm_90")
    assert not answer("scaled_mm.fp8_row", "sm_90", cublas="12.8")
    assert answer("scaled_mm.fp8_row", "sm_90", cublas="12.9")
    # Row scales then wait for our own epilogue, so the stride rule no longer applies.
    a = meta("fp8_row", 4096, 8192).narrow(1, 0, 4096)
    chosen = ng.explain(a, a, target=ng.Target("sm_89", windows=True), precision="fast")
    assert chosen.kernel == "vendor.fp8"


def switch_settings():
    names = [f"allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")]
    reductions = {
        name: (getattr(matmul, name), getattr(matmul, f"{name}_split_k")) for name in names
    }
    return reductions | {"allow_fp16_accumulation": matmul.allow_fp16_accumulation}


DEFAULTS = switch_settings()
each_switch = pytest.mark.parametrize(
    ("name", "value"),
    [
        ("allow_fp16_accumulation", True),
        ("allow_tf32", True),
        *itertools.product(list(DEFAULTS)[:2], [(False, True), (False, False)]),
    ],
    ids=str,
)


@pytest.fixture
def restored_switches():
    library, tf32 = preferred_blas_library(), matmul.allow_tf32
    yield
    for name, value in (DEFAULTS | {"allow_tf32": tf32}).items():
        setattr(matmul, name, value)
    preferred_blas_library(library)


def assert_unmoved_by(flip, multiply):
    """The second call finds the plan of the first, and the user's settings are left as set."""
    pairs = [(gaussian(dtype, 300, 4096), gaussian("fp8_row", 64, 4096)) for dtype in (FP16, BF16)]
    before = [multiply(a, b, out_dtype=FP32) for a, b in pairs]
    flip()
    settings = switch_settings(), preferred_blas_library()
    for (a, b), expected in zip(pairs, before, strict=True):
        assert_same(multiply(a, b, out_dtype=FP32), expected)
    assert (switch_settings(), preferred_blas_library()) == settings


@each_switch
def test_torch_never_sees_a_global_switch(name, value, pose_as, restored_switches):
    pose_as("sm_80")
    assert_unmoved_by(
        lambda: setattr(matmul, name, value),
        lambda a, b, **options: ng.gemm(a, b, backend="vendor.widen", **options),
    )


@on([WIDEN])
@each_switch
def test_no_global_switch_changes_a_bit(site, name, value, restored_switches):
    assert_unmoved_by(lambda: setattr(matmul, name, value), site.gemm)


@on([WIDEN])
def test_nor_does_the_preferred_library(site, restored_switches):
    assert_unmoved_by(lambda: preferred_blas_library("cublaslt"), site.gemm)


def test_switches_come_back_after_an_error_and_between_threads(restored_switches):
    matmul.allow_fp16_accumulation, seen = True, []

    def launch_many():
        for _ in range(200):
            with pytest.raises(MemoryError), switches.default_switches():
                threading.Event().wait(1e-5)
                seen.append(matmul.allow_fp16_accumulation)
                raise MemoryError

    threads = [threading.Thread(target=launch_many) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [False] * 600 and matmul.allow_fp16_accumulation


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("kernel", "first", "second"),
    [
        ("fp8", "fp8_row", "fp8_row"),
        ("fp8", "fp8_tensor", "fp8_tensor"),
        ("fp8_blocks", "fp8_1x128", "fp8_128x128"),
        ("rebased", "mxfp8", "mxfp4"),
    ],
)
def test_torch_itself_takes_one_row_and_narrowed_operands(kernel, first, second):
    for m, out in ((1, torch.empty(128, 1, dtype=BF16, device="cuda").T), (36, None)):
        a, b = integers(first, m, 1024).to("cuda"), integers(second, 128, 1024).to("cuda")
        a, b = a.narrow(1, 512, 512), b.narrow(1, 512, 512)
        result = ng.gemm(a, b, out=out, backend=f"vendor.{kernel}", precision="fast")
        assert_same(result, ng.reference.gemm(a, b, out_dtype=BF16))
