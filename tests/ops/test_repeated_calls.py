"""A call that looks like an earlier one, but is not, must not take that one's plan."""

import contextlib
import weakref

import emulator
import pytest
import torch
from support import FP32, MMA, MULTISTAGE, WGMMA, assert_same, integers, ints, replaced, site

import narrowgemm as ng
from narrowgemm.kernels.addresses import AddressLaunch
from narrowgemm.ops import execution
from narrowgemm.ops.prepared import Prepared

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
    rows = [a.new_ones(4, 64 + 8 * gap)[:, :64] for gap in range(execution._MOST_GUARDED + 2)]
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


@pytest.fixture
def layer(prepared):
    """One that has learnt its call, and the input of that call."""
    a, b, bias = operands()
    module = ng.nn.Linear.from_weight(b, bias).requires_grad_(False)
    module(a)
    return module, a


def as_gemm_gives(module, a):
    return ng.reference.gemm(a, module.packed, bias=module.bias).to(a.dtype)


def test_a_layer_repeats_without_putting_its_weight_together(layer, monkeypatch):
    module, a = layer
    right = as_gemm_gives(module, -a)
    monkeypatch.delattr(ng.nn.stored, "from_stored")
    assert_same(module(-a), right)


@pytest.mark.parametrize("change", [shifted, spread, lambda tensor: tensor.roll(1, -1)])
@pytest.mark.parametrize("name", ["input", "weight_e2m1", "scale_16_e4m3", "bias"])
def test_a_layer_follows_memory_swapped_under_it(layer, name, change):
    module, a = layer
    tensor = a if name == "input" else getattr(module, name)
    tensor.data = change(tensor)
    for _ in range(2):
        assert_same(module(a), as_gemm_gives(module, a))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 24, 300])
@pytest.mark.parametrize("format", ["nvfp4", "fp8_row"])
def test_a_repeated_layer_on_a_gpu_gives_what_gemm_does(format, tokens):
    module = ng.nn.Linear(256, 128, True, "cuda", torch.bfloat16, weights=format)
    module.requires_grad_(False)
    x = torch.randn(1, tokens, 256, dtype=torch.bfloat16, device="cuda")
    for a in (x, -x, shifted(x), shifted(-x), x):  # the same shape, but for a time misaligned
        assert_same(module(a), ng.gemm(a, module.packed, bias=module.bias))


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("site", "formats"),
    [
        pytest.param(*each.values, formats, marks=each.marks, id=f"{each.id}-{formats[1]}")
        for formats, sites in {
            (torch.bfloat16, "nvfp4"): [MMA, MULTISTAGE, WGMMA, site("cuda.mma", "cpu")],
            ("fp8_row", "fp8_row"): [WGMMA, site("cuda.wgmma", "cpu")],
        }.items()
        for each in sites
    ],
)
def test_a_launch_by_address_reads_each_calls_own_tensors(site, formats, grouped, prepared):
    # `site.gemm` would start the emulator afresh at each call, and so forget the plans.
    product = ng.grouped_gemm if grouped else ng.gemm
    reference = ng.reference.grouped_gemm if grouped else ng.reference.gemm
    with emulator.emulating() if site.is_emulated else contextlib.nullcontext():
        for turn in range(4):
            a, b = integers(formats[0], 8, 128), integers(formats[1], *[2] * grouped, 64, 128)
            arguments = [a, replaced(b, global_scale=2.0**turn)]
            options = {"bias": integers(FP32, 1, 64)[0].clone()}
            if grouped:
                arguments.append(ng.Groups.from_sizes(ints(turn + 1, 4)))
                options["gather"] = torch.randperm(8, dtype=torch.int32)
            right = reference(*arguments, **options).float()
            if turn >= 2:
                options["out"] = torch.empty(8, 64)
            arguments, options = site.put((arguments, options))
            assert_same(product(*arguments, **options, out_dtype=FP32, backend=site.kernel), right)
            plans = [each for each in execution._plans.values() if isinstance(each, Prepared)]
            assert all(isinstance(each.launch, AddressLaunch) for each in plans)
    assert len(prepared) == 2


@pytest.mark.emulated
def test_a_layer_whose_kernel_needs_alignment_notices_its_loss():
    a, b, bias = operands()
    module = ng.nn.Linear.from_weight(b, bias).requires_grad_(False)
    with emulator.emulating():
        for x in (a, -a, shifted(a), a):
            assert_same(module(x), as_gemm_gives(module, x))


def test_a_layer_follows_its_global_scale_and_its_bias(layer):
    module, a = layer
    results = [module(a)]
    for change in (
        lambda: module.global_scale.view(FP32).mul_(2),
        lambda: setattr(module, "global_scale", torch.exp2(torch.arange(8.0)).view(torch.int32)),
        lambda: setattr(module, "bias", None),
    ):
        change()
        results += [module(a), module(a)]
        assert_same(results[-1], as_gemm_gives(module, a))
        assert torch.equal(results[-1], results[-2]) and not torch.equal(results[-1], results[-3])


def test_layers_alike_in_all_but_format_keep_apart(prepared):
    a = operands()[0]
    modules = [ng.nn.Linear.from_weight(integers(name, 8, 64)) for name in ("mxfp8", "mxfp8_e5m2")]
    for module in modules * 3:
        assert_same(module(a), as_gemm_gives(module, a))


def test_a_repeated_layer_heeds_autocast_gradients_and_bad_input(layer):
    module, a = layer
    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
        with torch.autocast("cpu", dtype):
            assert module(a).dtype == dtype
    assert module(a.clone().requires_grad_()).requires_grad
    module.bias.requires_grad_()
    for enabled in (False, False, True, True):
        with torch.set_grad_enabled(enabled):
            assert module(a).requires_grad == enabled
    with pytest.raises(ValueError, match="same K"), torch.no_grad():
        module(a[:, :48])


@pytest.mark.parametrize("kernel", ["cpu.avx2", "cpu.portable"])
def test_a_few_tokens_round_to_bf16_as_torch_does(kernel):
    ties = [1 + 2.0**-8, 1 + 3 * 2.0**-8, -1 - 2.0**-8, 1 + 2.0**-8 + 2.0**-23]
    edges = [torch.finfo(FP32).max, torch.inf, -torch.inf, torch.nan, 2.0**-133, 3 * 2.0**-134, 0]
    values = torch.tensor(ties + edges)
    a, b = torch.zeros(2, 64, dtype=torch.bfloat16), integers("nvfp4", len(values), 64)
    for turn in range(len(values)):  # each meets both a whole vector and the row's tail
        bias = values.roll(turn)
        assert_same(ng.gemm(a, b, bias=bias, backend=kernel), bias.bfloat16().expand(2, -1))
