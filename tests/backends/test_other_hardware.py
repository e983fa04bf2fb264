"""Cards that are not here: what they would run, and as much of running it as can be done."""

import dataclasses
import itertools
import math
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    E4M3,
    FP16,
    FP32,
    INTERPRETED,
    NAMES,
    Site,
    assert_same,
    assert_within_contract,
    from_values,
    gaussian,
    integers,
    ints,
    meta,
    plan,
    replaced,
)

import narrowgemm as ng
from narrowgemm import torch_internals
from narrowgemm.backends import vendor
from narrowgemm.kernels.cuda import compiler, driver
from narrowgemm.operands.call import Call, check
from narrowgemm.ops import execution
from narrowgemm.ops.planning import forms_of
from narrowgemm.passes import global_scales

FNUZ_ROW = ng.Format("e4m3fnuz", "row", "fp32")
BLACKWELL = ["sm_100", "sm_103", "sm_120", "sm_121"]


@pytest.fixture
def pose_as(monkeypatch):
    def pose(arch, device="cpu", **facts):
        here = ng.Target.of(device)
        target = dataclasses.replace(here, arch=arch, shared_memory=None, mslk=True, **facts)
        monkeypatch.setattr(ng.Target, "of", staticmethod(lambda device: target))
        monkeypatch.setattr(execution, "_plans", {})

    return pose


@pytest.mark.parametrize(
    ("arch", "first", "second", "m", "kernel"),
    [
        *[(arch, "nvfp4", "nvfp4", 4096, "vendor.block_scaled") for arch in BLACKWELL],
        *[(arch, "mxfp8", "mxfp8", 4096, "vendor.block_scaled") for arch in [*BLACKWELL, "gfx950"]],
        ("sm_100", "mxfp4", "mxfp4", 4096, "vendor.block_scaled"),
        ("sm_120", "mxfp4", "mxfp4", 4096, "triton.block_scaled"),
        ("sm_121", "mxfp4", "mxfp4", 4096, "triton.block_scaled"),
        ("sm_100", "nvfp4", "nvfp4", 16, "triton.block_scaled"),
        ("sm_100", BF16, "nvfp4", 16, "cuda.mma"),
        ("sm_120", "mxfp8", "mxfp4", 4096, "triton.block_scaled"),
        ("sm_121", "mxfp8", "mxfp4", 4096, "triton.block_scaled"),
        ("sm_103", "mxfp6_e2m3", "mxfp4", 4096, "triton.block_scaled"),
        ("sm_103", "mxfp8", "nvfp4", 4096, "cuda.multistage"),
        ("gfx950", "mxfp8", "mxfp4", 16, "triton.block_scaled"),
        ("gfx950", "nvfp4", "nvfp4", 4096, "vendor.widen"),
        ("gfx942", FNUZ_ROW, FNUZ_ROW, 4096, "vendor.fp8"),
        ("gfx942", "fp8_row", "fp8_row", 4096, "vendor.widen"),
        ("gfx950", FNUZ_ROW, FNUZ_ROW, 4096, "vendor.widen"),
        ("gfx1201", "fp8_tensor", "fp8_tensor", 4096, "vendor.fp8"),
        ("gfx9500", "mxfp8", "mxfp8", 4096, "triton.portable"),
        ("sm_130", "mxfp8", "mxfp8", 4096, "cuda.multistage"),
        ("sm_130", "fp8_tensor", "fp8_tensor", 4096, "vendor.widen"),
    ],
    ids=str,
)
def test_choices(arch, first, second, m, kernel):
    assert plan(first, second, m, ng.Target(arch)).kernel == kernel


@pytest.mark.parametrize(("m", "kernel"), [(4, "cuda.mma"), (4096, "cuda.multistage")])
def test_sm_121_widens_where_triton_would_emulate(m, kernel):
    assert plan("mxfp4", "mxfp4", m, ng.Target("sm_121", torch="2.13.0")).kernel == kernel


@pytest.mark.parametrize(
    ("target", "format", "kernel", "reason"),
    [
        (ng.Target("sm_100", cublas="12.6"), "nvfp4", "vendor.block_scaled", "12.8"),
        (ng.Target("sm_100", mslk=False), "mxfp4", "vendor.block_scaled", "USE_MSLK"),
        (ng.Target("gfx950", rocm="6.4"), "mxfp8", "vendor.block_scaled", "ROCm 7.0"),
        (ng.Target("gfx950", rocm="7.14"), "mxfp8", "vendor.block_scaled", "swizzle"),
        (ng.Target("sm_90"), "mxfp8", "triton.block_scaled", "sm_120, sm_121, gfx950"),
        (ng.Target("sm_121", torch="2.13.0"), "mxfp8", "triton.block_scaled", "torch 2.14"),
        (ng.Target("gfx942"), "fp8_row", "vendor.fp8", "e4m3fnuz"),
        (ng.Target("sm_110", torch="2.11.0"), "mxfp8", "triton.portable", "2.12.1"),
    ],
)
def test_reasons(target, format, kernel, reason):
    assert reason in plan(format, format, 4096, target).rejected[kernel]


@pytest.mark.parametrize(
    "target",
    [
        *map(ng.Target, ["sm_75", "sm_80", "sm_89", "sm_90", *BLACKWELL, "gfx942", "gfx1201"]),
        ng.Target("sm_90", cuda="12.8", cublas="12.8"),
        ng.Target("sm_100", cuda="12.6", mslk=False),
        ng.Target("gfx950", rocm="7.0"),
        ng.Target("gfx950", rocm="6.4"),
    ],
    ids=lambda target: target.arch,
)
def test_no_kernel_leads_into_a_refused_path(target):
    taken = set()
    for format, precision in itertools.product([*NAMES, FNUZ_ROW], ("high", "fast")):
        first = "fp8_1x128" if format == "fp8_128x128" else format
        call = Call(meta(first, 512, 512), meta(format, 512, 512), precision=precision)
        problem = forms_of(call, check(call)).plain
        native = vendor.FP8, vendor.FP8_BLOCKS, vendor.REBASED, vendor.BLOCK_SCALED
        able = [kernel for kernel in native if not kernel.refusal(problem, target)]
        taken |= {kernel.feature(problem, target) for kernel in able}
    assert all(ng.supports(feature, target) for feature in taken)
    assert bool(taken) == bool(ng.supports("torch.scaled_mm.fp8_tensor", target))


def documented_scaled_mm(swizzled):
    """torch's block-scaled product, from its documented layouts, behind torch's own checks."""

    def values(elements, scale, scaling_type, swizzle):
        assert scale.is_contiguous() and scale.data_ptr() % 16 == 0
        assert F.SwizzleType(swizzle).name == ("SWIZZLE_32_4_4" if swizzled else "NO_SWIZZLE")
        block = {"BlockWise1x16": 16, "BlockWise1x32": 32}[F.ScalingType(scaling_type).name]
        is_fp4 = elements.dtype == torch.float4_e2m1fn_x2
        x = (ng.decode(elements.view(torch.uint8), "e2m1") if is_fp4 else elements).double()
        rows, columns, scale = len(x), x.shape[1] // block, scale.float()
        if swizzled:
            tiles = scale.view(-1, columns // 4, 32, 4, 4).permute(0, 3, 2, 1, 4)
            return x * tiles.reshape(-1, columns)[:rows].repeat_interleave(block, 1)
        assert rows % 32 == 0
        return x * scale.view(rows, columns).repeat_interleave(block, 1)

    def product(a, b, *arguments):
        # For MXFP4, the meta function counts bytes where the kernel counts elements.
        is_mxfp4 = (a.dtype, arguments[0][0].dtype) == (
            torch.float4_e2m1fn_x2,
            torch.float8_e8m0fnu,
        )
        if swizzled and not is_mxfp4:
            on_meta = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda tensor: tensor.to("meta"), (a, b, *arguments)
            )
            checked(*on_meta)
        *scales, bias, dtype = [x[0] if isinstance(x, list) else x for x in arguments]
        assert bias is None
        total = values(a, *scales[:3]) @ values(b.T, *scales[3:]).T
        if len(arguments[0]) == 2:  # cuBLAS's alpha is the fp32 product of the global scales
            total = total.float() * (arguments[0][1] * arguments[3][1])
        return total.to(dtype)

    checked = torch.ops.aten._scaled_mm_v2.default
    return types.SimpleNamespace(
        default=product, out=lambda *given, out: out.copy_(product(*given))
    )


@pytest.mark.parametrize("layout", ["linear", "swizzled"])
@pytest.mark.parametrize(
    ("arch", "first", "second"),
    [
        ("sm_100", "nvfp4", "nvfp4"),
        ("sm_100", "mxfp4", "mxfp4"),
        ("sm_120", "mxfp8", "mxfp8"),
        ("gfx950", "mxfp8", "mxfp8"),
        ("gfx950", "mxfp4", "mxfp4"),
    ],
)
def test_torch_is_given_block_scales_as_it_documents(
    arch, first, second, layout, pose_as, monkeypatch
):
    pose_as(arch)
    monkeypatch.setattr(
        torch_internals, "aten_scaled_mm_v2", documented_scaled_mm(arch != "gfx950")
    )
    site, b = Site("vendor.block_scaled", "cpu"), gaussian(second, 160, 256, scale_layout=layout)
    for m in (1, 32, 131):
        a = gaussian(first, m, 256, scale_layout=layout)
        assert_within_contract(site.gemm(a, b), a, b)
    options = {"bias": torch.ones(160), "epilogue": ng.Epilogue(activation="relu")}
    if second == "mxfp4" or arch == "gfx950":
        with pytest.raises(ng.UnsupportedError, match="no epilogue"):
            site.gemm(a, b, **options)
    else:
        torch.testing.assert_close(
            site.gemm(a, b, **options), ng.reference.gemm(a, b, **options, out_dtype=BF16)
        )


@pytest.fixture
def scaled_mm_spy(monkeypatch):
    spy = mock.Mock(wraps=documented_scaled_mm(swizzled=True))
    monkeypatch.setattr(torch_internals, "aten_scaled_mm_v2", spy)
    return spy


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    ("a_scale", "b_scale", "block_scale"),
    [
        (0.003, -0.07, 8.0),
        (None, 0.07, 1.0),
        (0.0, 0.07, 1.0),
        (1.1 * 2.0**110, 1.3 * 2.0**-120, 1.0),
        (1.1 * 2.0**-70, 1.3 * 2.0**-72, 448.0),  # their product is subnormal, and the result not
        (1.1 * 2.0**66, 1.3 * 2.0**66, 2.0**-9),  # their product is infinite, and the result not
    ],
)
def test_torch_applies_nvfp4s_global_scales(
    a_scale, b_scale, block_scale, dtype, pose_as, scaled_mm_spy
):
    pose_as("sm_100", torch="2.14.0")
    a = from_values(torch.randint(4, (9, 128)).float(), block_scale, "nvfp4", global_scale=a_scale)
    b = from_values(torch.randint(4, (32, 128)).float(), block_scale, "nvfp4", global_scale=b_scale)
    result = ng.gemm(a, b, out_dtype=dtype, backend="vendor.block_scaled")
    ng.testing.assert_gemm_close(result, a, b)
    assert scaled_mm_spy.out.call_args.kwargs["out"].data_ptr() == result.data_ptr()


@pytest.mark.parametrize(("version", "rows"), [("2.13.0", ()), ("2.14.0", (32,))])
def test_other_global_scales_are_left_to_our_epilogue(version, rows, pose_as, scaled_mm_spy):
    pose_as("sm_120", torch=version)
    a = gaussian("nvfp4", 9, 128)
    b = replaced(gaussian("nvfp4", 32, 128), global_scale=torch.rand(rows))
    assert_within_contract(ng.gemm(a, b, backend="vendor.block_scaled"), a, b)
    assert not scaled_mm_spy.out.called and len(scaled_mm_spy.default.call_args.args[2]) == 1


@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), *["cpu"] * INTERPRETED]
)
def test_the_kernels_for_global_scales_agree_with_torch(device):
    pairs = [(None, 0.3), (-3e-5, None), (0.0, 1.0), (1e-30, 3e-8), (1e30, 1e10), (math.nan, 1.0)]
    for pair in pairs:
        scales = [None if each is None else torch.tensor(each, device=device) for each in pair]
        plain, fused = [global_scales.join(*scales, fused=each) for each in (False, True)]
        for actual, expected in zip(fused, plain, strict=True):
            assert_same(actual, expected)
        out = (torch.rand(3, 50_000, device=device) + 1).to(BF16)
        expected = (out.double() * plain.excess).to(BF16)
        global_scales.apply_excess(out, fused.excess, fused=True)
        assert_same(out, expected)


@pytest.mark.parametrize("precision", ["high", "fast"])
@pytest.mark.skipif(
    not ng.supports("torch.scaled_mm.fp8_row", ng.Target.of("cpu")).confirmed,
    reason="needs torch's FP8 product on a CPU",
)
def test_torch_is_given_fnuz_on_gfx942(precision, pose_as):
    pose_as("gfx942")
    a, b = integers(FNUZ_ROW, 19, 64), integers(FNUZ_ROW, 48, 64)
    result = ng.gemm(a, b, backend="vendor.fp8", precision=precision)
    assert_same(result, ng.reference.gemm(a, b, out_dtype=BF16))


@pytest.mark.parametrize("order", ["acc a b", "acc b a", "a b acc"])
def test_torch_may_apply_rebased_scales_in_any_order(order, pose_as, monkeypatch):
    def multiply(a, b, a_scale, b_scale, out):
        factors = {"acc": a.float() @ b.float(), "a": a_scale, "b": b_scale}
        out.copy_(math.prod(factors[name] for name in order.split()))

    pose_as("sm_90")
    monkeypatch.setattr(vendor.rebased, "_multiply", multiply)
    scales = 2.0 ** torch.tensor([-50, 0, 100, 127]).repeat(4)[:, None]
    a = from_values(torch.ones(16, 128), scales, "mxfp8")
    result = ng.gemm(a, a, backend="vendor.rebased", precision="fast")
    assert_same(result, ng.reference.gemm(a, a, out_dtype=BF16))


def interpreted_dot_scaled(builder, a, a_scale, a_type, b, b_scale, b_type, _, __, ___, acc):
    """The interpreter lacks the instruction."""

    def values(codes, scale, element):
        codes, stored = torch.from_numpy(codes.copy()), torch.from_numpy(scale.data.copy())
        x = ng.decode(codes, element.name.lower()).double()
        scales = stored.view(E4M3 if scale.dtype.is_fp8() else torch.float8_e8m0fnu).float()
        return x * scales.repeat_interleave(x.shape[1] // scales.shape[1], 1)

    product = values(a.data, a_scale, a_type) @ values(b.data.T, b_scale, b_type).T
    return type(acc)(acc.data + product.float().numpy(), acc.dtype)


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=pytest.mark.hopper),
        *["cpu"] * INTERPRETED,
    ]
)
def block_scaled(request, monkeypatch):
    """Hopper runs the same source through Triton's emulation of the instruction."""
    if request.param == "cpu":
        from triton.runtime.interpreter import InterpreterBuilder

        monkeypatch.setattr(InterpreterBuilder, "create_dot_scaled", interpreted_dot_scaled, False)
    return Site("triton.block_scaled", request.param)


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("arch", "first", "second"),
    [
        ("sm_100", "mxfp8_e5m2", "mxfp4"),
        ("sm_120", "mxfp8_e5m2", "mxfp4"),
        ("sm_120", "mxfp4", "mxfp4"),
        ("sm_120", "mxfp6_e2m3", "mxfp6_e3m2"),
    ],
)
def test_mx_on_block_scaled_instructions(block_scaled, arch, first, second, pose_as):
    pose_as(arch, block_scaled.device)
    for k in (256, 141):
        a, b = gaussian(first, 40, k, scale_layout="swizzled"), gaussian(second, 130, k)
        assert_within_contract(block_scaled.gemm(a, b, out_dtype=FP32), a, b)


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_mixed_groups_on_block_scaled_instructions(block_scaled, arch, pose_as):
    pose_as(arch, block_scaled.device)
    a, b = integers("mxfp8_e5m2", 90, 128), integers("mxfp4", 3, 96, 128)
    groups, c = ng.Groups.from_sizes(ints(17, 0, 70)), integers(FP16, 90, 96)
    values = ng.reference.grouped_gemm(a, b, groups, epilogue=ng.Epilogue(1.0, 0.5, c))
    result = block_scaled.grouped_gemm(
        a, b, groups, epilogue=ng.Epilogue(1.0, 0.5, c, out_format="mxfp4")
    )
    expected = ng.quantize(values.float(), "mxfp4", scale_rule="rceil")
    assert_same(result.dequantize(), expected.dequantize())
    along_k = ng.Groups.from_sizes(ints(33, 0, 70), "k")
    assert_same(
        block_scaled.grouped_gemm(a, b[0], along_k, out_dtype=FP32),
        ng.reference.grouped_gemm(a, b[0], along_k),
    )


@pytest.mark.skipif(not INTERPRETED, reason="Triton emulates NVFP4's instruction on no GPU")
def test_nvfp4_on_block_scaled_instructions(pose_as, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    monkeypatch.setattr(InterpreterBuilder, "create_dot_scaled", interpreted_dot_scaled, False)
    pose_as("sm_100")
    a, b = gaussian("nvfp4", 20, 77), gaussian(ng.Format("e2m1", (16, 16), "e4m3"), 50, 77)
    a, b = replaced(a, global_scale=2.0**110), replaced(b, global_scale=2.0**-120)
    a.data[:, -1] |= 0x70  # the padding of an odd row
    assert_within_contract(ng.gemm(a, b, out_dtype=FP32, backend="triton.block_scaled"), a, b)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("arch", "kernel", "first", "second", "m"),
    [
        ("sm_80", "cuda.mma", BF16, "nvfp4", 1),
        ("sm_80", "cuda.mma", FP16, "nvfp4", 40),
        ("sm_80", "cuda.mma", FP16, "mxfp4", 7),
        ("sm_80", "cuda.multistage", BF16, "nvfp4", 200),
        ("sm_80", "cuda.multistage", FP16, "fp8_128x128", 70),
        ("sm_80", "triton.portable", BF16, "nvfp4", 200),
        ("sm_80", "triton.portable", "fp8_1x128", "fp8_128x128", 200),
        ("sm_80", "triton.portable", "mxfp8", "mxfp4", 16),
        ("sm_80", "vendor.widen", BF16, "fp8_row", 300),
        ("sm_89", "triton.portable", "fp8_row", "fp8_row", 200),
        ("sm_75", "triton.portable", FP16, "nvfp4", 20),
    ],
    ids=str,
)
def test_older_cards_code_runs_on_hopper(arch, kernel, first, second, m, pose_as, monkeypatch):
    """Both compilers target the older card, and only the last step assembles for this one."""
    pose_as(arch, "cuda")
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", arch.replace("_", ""))
    monkeypatch.setattr(driver, "image_of", as_sm_80_ptx)
    a, b = gaussian(first, m, 1056), gaussian(second, 300, 1056)
    result = Site(kernel, "cuda").gemm(a, b, out_dtype=FP32)
    assert_within_contract(result, a, b, fp8_cores=arch == "sm_89")


def as_sm_80_ptx(variant):
    image = compiler.build(variant._replace(arch="compute_80")).image
    assert b".target sm_80" in image
    return image
