"""The passes around a product of rebased operands: each kernel beside its plain PyTorch."""

import pytest
import torch
from support import BF16, DEVICES, E4M3, FP32, INTERPRETED, assert_same, from_values

import narrowgemm as ng
from narrowgemm.passes.rebase import rebase, uncap

pytestmark = [
    pytest.mark.sanitized,
    pytest.mark.parametrize("device", DEVICES if INTERPRETED else DEVICES[1:]),
]


@pytest.mark.parametrize(("format", "k"), [("mxfp8_e5m2", 160), ("mxfp8", 8352), ("mxfp4", 256)])
def test_the_rebasing_kernel_writes_the_same_bytes(device, format, k):
    x = torch.randn(2, 3, k) * 2.0 ** torch.randint(-12, 3, (k // 32,)).repeat_interleave(32)
    x[0, 0], x[0, 1], x[1, 0] = 0, x[0, 1] * 2.0**-122, x[1, 0] * 2.0**120
    a = ng.quantize(x, format)
    plain = rebase(a, fused=False)
    assert torch.equal(rebase(a.to(device), fused=True).cpu(), plain)

    in_order = rebase(a.to(device), interleaves=False, fused=True).cpu()
    assert torch.equal(in_order[:-24], plain[:-24].view(-1, 8, 4, 4).transpose(1, 2).flatten())

    codes, scales = in_order[:-24].view(E4M3).float(), in_order[-24:].view(FP32)[:, None]
    values = codes.view(6, -1)[:, :k] * scales
    assert ((values - a.dequantize().view(6, k)).abs() <= scales * 2.0**-10).all()


@pytest.mark.parametrize("fused", [True, False])
def test_capped_scales_stop_at_the_cap(device, fused):
    scales = torch.tensor([2.0**-118, 1, 2.0**68, 2.0**69, 2.0**127, 1])[:, None]
    elements = torch.ones(6, 32)
    elements[5, 9] = torch.nan
    a = from_values(elements, scales, "mxfp8").to(device)
    capped = torch.empty(6, 1, device=device)
    rebase(a, capped=capped, fused=fused)
    assert_same(capped, 2.0 ** torch.tensor([[-126], [-8], [60], [60], [60], [torch.nan]]))


@pytest.mark.parametrize("fused", [True, False])
def test_uncapping_restores_what_lies_above_the_cap(device, fused):
    """Three of the four tiles have such a scale, and the result is a slice of a wider one."""
    a_scale, b_scale = torch.ones(515, 1), torch.full((520, 1), 2.0**60)
    a_scale[514], a_scale[7], b_scale[519] = 2.0**119, torch.nan, 2.0**61
    wider = torch.randn(515, 528).to(BF16)
    expected, result = wider.clone(), wider.to(device)
    expected[514, 4:524] *= 2.0**59
    expected[:, 523] *= 2
    uncap(result[:, 4:524], a_scale.to(device), b_scale.to(device), fused=fused)
    assert_same(result, expected)
