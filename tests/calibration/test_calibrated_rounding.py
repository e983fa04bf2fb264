"""The arithmetic of calibration, on one layer or two."""

import pytest
import torch
from calibration_support import correlated, loss, packed_copy
from torch.nn import Linear, Sequential

import narrowgemm as ng
from narrowgemm.calibration.curvature import Curvature
from narrowgemm.calibration.feedback import _nearest
from narrowgemm.calibration.outputs import backpropagate
from narrowgemm.formats.codec import code_values, round_to_codes
from narrowgemm.formats.elements import ELEMENTS
from narrowgemm.formats.format import NAMED_FORMATS

OTHER_FORMATS = [ng.Format("e2m1", (16, 16), "e4m3"), ng.Format("e2m1", "row", "e8m0")]


@pytest.mark.parametrize("format", [*NAMED_FORMATS, *OTHER_FORMATS], ids=str)
def test_every_format_gains_on_inputs_that_it_did_not_see(format):
    """Neither size is a multiple of a block, or of the groups of rows."""
    layer, x = Linear(136, 37), correlated(512, 136, seed=1)
    calibrated, report = packed_copy(layer, format, calibration=[correlated(2048, 136)])
    nearest = packed_copy(layer, format)[0]
    assert calibrated.format == nearest.format
    assert loss(calibrated, layer, x) < 0.5 * loss(nearest, layer, x)
    assert report.uncalibrated == {}


def test_errors_go_where_later_layers_do_not_look():
    """The inputs are white, so that only the feedback across rows can gain this much."""
    model, x = Sequential(Linear(64, 128), Linear(128, 4)), torch.randn(2, 4096, 64)
    calibrated = packed_copy(model, skip="1", calibration=[x[0]])[0]
    nearest = packed_copy(model, skip="1", scale_rule="mse")[0]
    assert loss(calibrated, model, x[1]) < 0.35 * loss(nearest, model, x[1])


def test_the_estimate_of_each_layer_is_near_what_it_costs():
    model = Sequential(Linear(64, 64), torch.nn.Tanh(), Linear(64, 64))
    model[0].weight.data *= 4
    batches, x = [torch.randn(8192, 64)], torch.randn(4096, 64)
    calibrated, report = packed_copy(model, calibration=batches)
    for index in (0, 2):
        alone = Sequential(*model)
        alone[index] = calibrated[index]
        assert report.kl[str(index)] == pytest.approx(loss(alone, model, x), rel=0.25)
    assert list(report.kl.values()) == sorted(report.kl.values(), reverse=True)


@pytest.mark.parametrize("tokens", [32, 64])
def test_few_tokens_do_no_harm_on_other_inputs(tokens):
    layer, x = Linear(256, 64), torch.randn(512, 256)
    calibrated = packed_copy(layer, calibration=[correlated(tokens, 256)])[0]
    assert loss(calibrated, layer, x) < 1.15 * loss(
        packed_copy(layer, scale_rule="amax")[0], layer, x
    )


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_row"])
@pytest.mark.parametrize("magnitude", [0.0, 1e-30, 1e12])
def test_weights_of_any_size(format, magnitude):
    layer = Linear(64, 32, bias=False)
    layer.weight.data *= magnitude
    layer.weight.data[:, :32] = 0
    x = correlated(256, 64)
    x[:, 40] = 0
    packed = packed_copy(layer, format, calibration=[x])[0].packed.dequantize().double()
    assert (packed - layer.weight).norm() <= 0.4 * layer.weight.double().norm()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_weights_at_the_end_of_their_dtype_stay_finite(format):
    layer = Linear(64, 32, bias=False, dtype=torch.float16)
    layer.weight.data = (torch.randn(32, 64) * 6e4).clamp(-65504, 65504).half()
    packed = packed_copy(layer, format, calibration=[correlated(256, 64).half()])[0].packed
    assert packed.dequantize().half().isfinite().all()


def test_inputs_with_one_huge_direction_in_bf16():
    """Rounded to bf16, their sum of products is not positive definite."""
    layer = Linear(512, 32, dtype=torch.bfloat16)
    x = (torch.randn(2, 16384, 1) * torch.randn(512) * 100 + torch.randn(2, 16384, 512)).bfloat16()
    calibrated, nearest = packed_copy(layer, calibration=[x[0]])[0], packed_copy(layer)[0]
    assert loss(calibrated, layer, x[1, :64]) < 0.1 * loss(nearest, layer, x[1, :64])


@pytest.mark.parametrize("element", ELEMENTS.values(), ids=list(ELEMENTS))
def test_rounding_in_the_loop_is_that_of_the_codec(element):
    values = torch.randn(4096) * torch.logspace(-6, 6, 4096)
    values = torch.cat([values, torch.arange(-64, 64) / 8])  # which has ties
    expected = code_values(round_to_codes(values, element), element)
    assert torch.equal(_nearest(values.clone(), element), expected)


def test_curvature_is_the_sum_over_all_batches():
    x, gradient, curvature = torch.randn(60, 1100).sign(), torch.randn(60, 8), Curvature()
    gradient[:10] = 0
    for rows in (slice(25), slice(25, None)):
        curvature.add(x[rows], gradient[rows])
    inputs = x.T @ (x * gradient.square().sum(1, keepdim=True))
    torch.testing.assert_close(curvature.inputs.triu(), inputs.triu(), rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(curvature.outputs.triu(), (gradient.T @ gradient).triu())
    assert (curvature.tokens, curvature.input_amax) == (50, 1)
    curvature.add(torch.zeros(1, 1100), torch.full((1, 8), 1e6))  # as for a padding token
    torch.testing.assert_close(curvature.outputs.triu(), (gradient.T @ gradient).triu())


def test_the_gradient_of_logits_has_the_curvature_of_the_kl_divergence():
    row, generator = torch.tensor([2.0, 0.0, -1.0, -torch.inf]), torch.Generator().manual_seed(0)
    logits = row.repeat(2, 16, 1).requires_grad_()
    mask, gradients = torch.tensor([[1] * 16, [0] * 16]), []
    for _ in range(300):
        logits.grad = None
        assert backpropagate({"logits": logits}, mask, generator) == 16
        assert not logits.grad[1].any()
        gradients.append(logits.grad[0])
    gradients, p = torch.cat(gradients), row.softmax(0)
    covariance = gradients.T @ gradients / len(gradients)
    torch.testing.assert_close(covariance, p.diag() - p.outer(p), rtol=0, atol=0.01)
