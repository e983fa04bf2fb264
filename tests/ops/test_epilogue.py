import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    E4M3,
    FLOAT8,
    FP4,
    FP8,
    FP16,
    FP32,
    Guarded,
    assert_same,
    assert_same_bytes,
    assert_within_contract,
    gaussian,
    integers,
    on,
    ones,
)

import narrowgemm as ng
from narrowgemm import enums

GPT_OSS = ng.Gated("silu", layout="interleaved", alpha=1.702, limit=7.0, up_offset=1.0)
ACTIVATIONS = [*enums.ACTIVATIONS, ng.Gated(), ng.Gated("gelu", limit=3.0), GPT_OSS]


def operands(m=21, n=150, k=96):
    return integers(BF16, m, k), integers("nvfp4", n, k)


def test_the_reference_is_torchs_formula():
    a, b, c, bias = [torch.randn(shape) for shape in ((5, 8), (6, 8), (5, 6), (6,))]
    y = 0.5 * a.double() @ b.double().T + 2 * c.double() + bias.double()
    gate, up = y[:, ::2].clamp(max=7), y[:, 1::2].clamp(-7, 7)
    expected = {
        "relu": y.relu(),
        "relu2": y.relu().square(),
        "gelu": F.gelu(y),
        "gelu_tanh": F.gelu(y, approximate="tanh"),
        "silu": F.silu(y),
        ng.Gated(): F.silu(y[:, :3]) * y[:, 3:],
        ng.Gated("gelu", limit=3.0): F.gelu(y[:, :3].clamp(max=3)) * y[:, 3:].clamp(-3, 3),
        GPT_OSS: gate * (1.702 * gate).sigmoid() * (up + 1),
    }
    for activation in ACTIVATIONS:
        values = expected[activation]
        epilogue = ng.Epilogue(0.5, 2.0, c, activation)
        torch.testing.assert_close(
            ng.reference.gemm(a, b, bias=bias, epilogue=epilogue), values, rtol=1e-12, atol=1e-14
        )


def test_the_reference_rounds_once():
    a, b = torch.tensor([[1, 2.0**-8, 2.0**-40]]), torch.ones(1, 3)
    assert ng.reference.gemm(a, b, out_dtype=BF16).item() == 1 + 2.0**-7


@on(FP4)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations(site, activation):
    a, b = operands()
    options = {
        "bias": integers(BF16, 150),
        "epilogue": ng.Epilogue(0.25, -0.5, integers(FP16, 21, 150), activation),
    }
    result = site.gemm(a, b, out_dtype=FP32, **options)
    torch.testing.assert_close(
        result.cpu().double(), ng.reference.gemm(a, b, **options), rtol=1e-5, atol=1e-5
    )


@on([*FP4, FP8])
@pytest.mark.parametrize("dtype", [BF16, FP16, *FLOAT8], ids=str)
def test_results_are_rounded_once_and_fp8_saturates(site, dtype):
    a, b = (
        (integers(E4M3, 21, 96), integers("fp8_row", 160, 96))
        if site.kernel == "vendor.fp8"
        else operands(n=157)
    )
    options = {
        "bias": integers(FP32, b.shape[0]) / 1024,
        "epilogue": ng.Epilogue(alpha=torch.tensor(16.0)),
    }
    guarded = Guarded((21, b.shape[0]), dtype, site.device)
    site.gemm(a, b, out=guarded.out, **options)
    assert_same(guarded.out.float(), ng.reference.gemm(a, b, out_dtype=dtype, **options).float())
    guarded.assert_intact()


@on([*FP4, FP8])
def test_alpha_reaches_an_fp8_result(site):
    b = ones(E4M3 if site.kernel == "vendor.fp8" else "nvfp4", 16, 32)
    result = site.gemm(ones(E4M3, 16, 32), b, epilogue=ng.Epilogue(alpha=0.5), out_dtype=E4M3)
    assert (result.float() == 16).all()


@on(FP4)
def test_a_batch_has_its_own_alphas_betas_and_biases(site):
    a, b = integers(BF16, 3, 5, 64), integers("mxfp4", 3, 40, 64)
    alpha, beta = torch.tensor([1, 0, 0.5, 0, -2, 0])[::2], torch.tensor([2, 0, 1], dtype=BF16)
    options = {
        "bias": integers(FP16, 40, 3).T,
        "epilogue": ng.Epilogue(alpha, beta, integers(FP32, 3, 40, 5).mT),
    }
    assert_same(site.gemm(a, b, out_dtype=FP32, **options), ng.reference.gemm(a, b, **options))


@on(FP4)
def test_out_may_be_c_and_c_is_unread_at_beta_zero(site):
    a, b = operands()
    total = site.put(integers(FP32, 21, 150))
    expected = ng.reference.gemm(a, b) + total.cpu()
    assert_same(site.gemm(a, b, epilogue=ng.Epilogue(beta=1, c=total), out=total), expected)
    unread = ng.Epilogue(c=total.fill_(torch.nan))
    assert_same(site.gemm(a, b, epilogue=unread, out=total), ng.reference.gemm(a, b))


OUTPUTS = [
    ("mxfp4", None, "linear", None),
    ("mxfp8", 0.3, "swizzled", ng.Gated("relu")),
    ("mxfp6_e3m2", None, "linear", ng.Gated("relu", layout="interleaved")),
    ("nvfp4", 0.05, "swizzled", "relu"),
    ("nvfp4", None, "linear", None),
    (ng.Format("e4m3fnuz", 16, "fp32"), None, "linear", None),
    ("fp8_1x128", None, "linear", ng.Gated("relu")),
    ("fp8_1x128", None, "linear", None),
    (ng.Format("e2m1", 64, "e4m3"), 0.05, "swizzled", None),
    (ng.Format("e5m2", 256, "fp32"), None, "linear", None),
    (ng.Format("e4m3", 512, "fp32"), None, "linear", None),
    ("fp8_row", None, "linear", None),
]


@on(FP4)
@pytest.mark.parametrize(("format", "global_scale", "layout", "activation"), OUTPUTS, ids=str)
def test_a_scaled_result_is_the_quantised_product(site, format, global_scale, layout, activation):
    a, b = operands(n=298)
    a[3], a[4, 0] = 0, torch.nan if global_scale or format != "nvfp4" else 1
    values = ng.reference.gemm(a, b, epilogue=ng.Epilogue(activation=activation)).float()
    rule = "rceil" if str(format).startswith("mx") else None
    expected = ng.quantize(
        values, format, scale_rule=rule, global_scale=global_scale, scale_layout=layout
    )
    epilogue = ng.Epilogue(
        activation=activation,
        out_format=format,
        out_global_scale=global_scale,
        out_scale_layout=layout,
    )
    result = site.gemm(a, b, epilogue=epilogue)
    assert_same(result.scale, expected.scale)
    assert_same(result.dequantize(), expected.dequantize())


@on(FP4)
@pytest.mark.parametrize("layout", ["linear", "swizzled"])
def test_a_scaled_result_feeds_the_next_product(site, layout):
    a, b, after = integers(BF16, 2, 9, 96), integers("nvfp4", 128, 96), gaussian("mxfp4", 40, 128)
    epilogue = ng.Epilogue(alpha=1 / 3, out_format="mxfp4", out_scale_layout=layout)
    hidden = site.gemm(a, b, epilogue=epilogue)
    plain = site.gemm(a, b, epilogue=ng.Epilogue(alpha=1 / 3), out_dtype=FP32)
    assert_same_bytes(hidden, ng.quantize(plain, "mxfp4", scale_rule="rceil", scale_layout=layout))
    assert_within_contract(site.gemm(hidden, after, out_dtype=FP32), hidden.to("cpu"), after)
