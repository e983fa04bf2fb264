"""A call that looks like an earlier one, but is not, must not take that one's plan."""

import weakref

import pytest
import torch
from support import FP32, assert_same, integers, ints, replaced

import narrowgemm as ng
from narrowgemm.ops import execution

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def prepared(monkeypatch):
    """The calls that needed a new plan."""
    calls, prepare = [], execution._prepare
    monkeypatch.setattr(execution, "_plans", {})
    monkeypatch.setattr(execution, "_prepare", lambda call: calls.append(1) or prepare(call))
    return calls


def operands(device="cpu"):
    a, bias = integers(torch.bfloat16, 4, 64), integers(FP32, 2, 8)[0].clone()
    b = replaced(integers("nvfp4", 8, 64), global_scale=2.0)
    return a.to(device), b.to(device), bias.to(device)


def expected(a, b, bias):
    return a.float() @ b.dequantize().T + bias


def shifted(tensor):
    flat = tensor.new_empty(tensor.numel() + 1)[1:]
    return flat.view(tensor.shape).copy_(tensor)


def spread(tensor):
    return tensor.new_empty(*tensor.shape, 2)[..., 0].copy_(tensor)


@pytest.mark.parametrize("change", [shifted, spread])
@pytest.mark.parametrize("which", range(5))
def test_memory_swapped_under_a_tensor_gets_its_own_plan(which, change, prepared):
    a, b, bias = operands()
    out, right = torch.empty(4, 8), expected(a, b, bias)
    for _ in range(2):
        ng.gemm(a, b, bias=bias, out=out)
    tensor = (a, b.data, b.scale, bias, out)[which]
    tensor.data = change(tensor)
    assert_same(ng.gemm(a, b, bias=bias, out=out.zero_()), right)
    assert len(prepared) == 2


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda a, bias: a.t_(), "same K"),
        (lambda a, bias: bias.resize_(7), "bias has shape"),
        (lambda a, bias: setattr(a, "data", a.view(torch.int16)), "int16"),
        (lambda a, bias: setattr(bias, "data", bias.view(torch.int32)), "int32"),
    ],
)
def test_a_tensor_spoilt_in_place_is_checked_again(change, error):
    a, b, bias = operands()
    ng.gemm(a, b, bias=bias)
    change(a, bias)
    with pytest.raises((TypeError, ValueError), match=error):
        ng.gemm(a, b, bias=bias)


def test_a_tensor_on_another_device_is_checked_again():
    a, b, bias = operands()
    ng.gemm(a, b, bias=bias)
    with pytest.raises(ValueError, match="bias is on meta"):
        ng.gemm(a, b, bias=bias.to("meta"))


def test_gradients_negation_and_subclasses_still_reach_the_operator():
    class Marked(torch.Tensor):
        pass

    a, b, bias = operands()
    right = ng.gemm(a, b, bias=bias)
    assert_same(ng.gemm(torch._neg_view(-a), b, bias=bias), right)
    assert type(ng.gemm(a.as_subclass(Marked), b, bias=bias)) is Marked
    bias.requires_grad_()
    for enabled in (True, False, True):
        with torch.set_grad_enabled(enabled):
            assert ng.gemm(a, b, bias=bias).requires_grad == enabled


@pytest.mark.parametrize("start", [0, 16, 112, 128, 368])
def test_an_out_that_moves_onto_an_operand_is_refused(start):
    a, b, _ = operands()
    memory = a.new_zeros(1024)
    a = memory[128:384].view(4, 64).copy_(a)
    right = ng.gemm(a, b, out=memory[384:416].view(4, 8))
    out = memory[start : start + 32].view(4, 8)
    if start + 32 <= 128:
        assert_same(ng.gemm(a, b, out=out), right)
        return
    with pytest.raises(ValueError, match="out shares memory with a"):
        ng.gemm(a, b, out=out)


def test_alternating_calls_are_each_planned_once(prepared):
    a, b, _ = operands()
    rows = [a.new_ones(4, 64 + 8 * gap)[:, :64] for gap in range(execution._MOST_SHORTCUTS + 2)]
    for each in rows * 2:
        assert_same(ng.gemm(each, b, out_dtype=FP32), expected(each, b, 0))
    for _ in range(2):
        assert_same(ng.gemm(a, a, out_dtype=FP32), a.float() @ a.float().T)
    assert len(prepared) == len(rows) + 1


def test_plans_hold_no_tensor(prepared):
    a, _, bias = operands()
    sizes, out = ints(4), torch.empty(4, 8)
    ng.grouped_gemm(a, integers("nvfp4", 1, 8, 64), ng.Groups.from_sizes(sizes), bias=bias, out=out)
    references = [weakref.ref(tensor) for tensor in (a, bias, sizes, out)]
    del a, bias, sizes, out
    assert prepared and not any(reference() is not None for reference in references)


@pytest.mark.parametrize("device", DEVICES)
def test_results_are_ordinary_tensors(device):
    a, b, _ = operands(device)
    for inference in (False, True, False):
        with torch.inference_mode(inference):
            result = ng.gemm(a.view(2, 2, 64), b)
        assert (result.shape, result.stride()) == ((2, 2, 8), (16, 8, 1))
        assert (result.device, result.is_inference()) == (a.device, inference)
