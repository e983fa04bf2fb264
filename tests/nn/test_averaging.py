"""Moving averages leave a packed layer's codes and scales alone, or raise."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from module_support import (
    MODULES,
    STATIC,
    each_module,
    stored_tensors,
    tensors_of,
)
from support import assert_same
from torch.optim import swa_utils

import narrowgemm as ng

AVERAGES = {
    "swa": {},
    "ema": {"avg_fn": swa_utils.get_ema_avg_fn(0.9999)},
    "multi ema": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9999)},
}


def assert_same_stored(module, expected):
    for pair in zip(stored_tensors(module), stored_tensors(expected), strict=True):
        assert torch.equal(*pair)


@each_module
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("options", AVERAGES.values(), ids=AVERAGES)
def test_averaging_leaves_a_frozen_weight_and_averages_the_bias(build, options, use_buffers):
    module = build()
    averaged = swa_utils.AveragedModel(module, use_buffers=use_buffers, **options)
    bias, mean = [next(p for p in m.parameters() if p.requires_grad) for m in (module, averaged)]
    for step in range(5):
        bias.data.fill_(step)
        averaged.update_parameters(module)
    assert_same_stored(averaged.module, module)
    assert mean.mean().item() == pytest.approx(1e-3 if options else 2.0, rel=1e-2)


def blend(mean, new):
    return 0.9999 * mean + (1 - 0.9999) * new


LOOPS = {
    "copy_": (tensors_of, lambda mean, new: mean.copy_(blend(mean, new))),
    "data": (
        lambda m: m.parameters(),
        lambda mean, new: mean.data.copy_(blend(mean.data, new.data)),
    ),
    "detach": (tensors_of, lambda mean, new: mean.detach().copy_(blend(mean, new))),
    "state_dict": (
        lambda m: m.state_dict().values(),
        lambda mean, new: mean.copy_(blend(mean, new)),
    ),
}


def after_assign(layer):
    layer.load_state_dict(
        safetensors.torch.load(safetensors.torch.save(layer.state_dict())), assign=True
    )
    return layer


def after_meta(layer):
    state = layer.state_dict()
    layer.to("meta").to_empty(device="cpu").load_state_dict(state)
    return layer


@torch.no_grad()
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    "history",
    [lambda m: m.half(), lambda m: pickle.loads(pickle.dumps(m)), after_assign, after_meta],
)
def test_a_hand_written_average_changes_nothing_or_raises(loop, history):
    (tensors, update), layer = LOOPS[loop], MODULES["input scale"]()
    averaged = history(copy.deepcopy(layer))
    if loop == "data":  # which only a deep copy's own Parameters can refuse
        averaged = copy.deepcopy(averaged).half()
    for _ in range(3):
        for pair in zip(tensors(averaged), tensors(layer), strict=True):
            update(*pair)
    assert_same_stored(averaged, layer)
    with pytest.raises(RuntimeError, match="Average only the floating-point tensors"):
        for pair in zip(tensors(averaged), tensors(ng.nn.Linear(64, 64, **STATIC)), strict=True):
            update(*pair)
    assert_same_stored(averaged, layer)


@torch.no_grad()
@pytest.mark.parametrize(
    "update",
    [
        lambda mean, new: mean.mul_(0.99).add_(new, alpha=0.01),
        lambda mean, new: mean.data.lerp_(new, 0.01),
        lambda mean, new: torch._foreach_lerp_([mean], [new], 0.01),
    ],
)
def test_an_average_in_place_raises(update):
    layer = MODULES["input scale"]()
    averaged = copy.deepcopy(layer)
    for pair in zip(stored_tensors(averaged), stored_tensors(layer), strict=True):
        with pytest.raises(RuntimeError):
            update(*pair)
    assert_same_stored(averaged, layer)


@pytest.mark.gpu
@torch.no_grad()
def test_an_average_on_a_gpu_keeps_its_codes_and_runs_in_compiled_cuda_graphs():
    layer, x = ng.nn.Linear(64, 64, False, "cuda"), torch.randn(3, 64, device="cuda")
    averaged = swa_utils.AveragedModel(layer, use_buffers=True, **AVERAGES["multi ema"])
    compiled = torch.compile(averaged, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        averaged.update_parameters(layer)
        assert_same(compiled(x), layer(x))
