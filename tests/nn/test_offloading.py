"""Packed and recipe layers that accelerate offloads."""

import copy

import pytest
import torch
from model_support import assert_near, tiny_model
from module_support import (
    STATIC,
    experts,
    inputs_for,
)
from support import BF16, assert_same

import narrowgemm as ng

IDS = torch.arange(3, 19).view(2, 8)


def offloaded(model, way, folder):
    accelerate = pytest.importorskip("accelerate")
    if way == "cpu":
        return accelerate.cpu_offload(model, "cpu")
    if way == "cpu, with buffers":
        return accelerate.cpu_offload(model, "cpu", offload_buffers=True)
    if way == "cpu, experts at once":
        return accelerate.cpu_offload(model, "cpu", preload_module_classes=["Experts"])
    if way == "disk":
        return accelerate.disk_offload(model, folder, "cpu", offload_buffers=True)
    places = {name: "cpu" for name, _ in model.model.named_children()} | {"layers": "disk"}
    places = {f"model.{name}": place for name, place in places.items()} | {"lm_head": "cpu"}
    return accelerate.dispatch_model(model, places, main_device="cpu", offload_dir=folder)


each_way = pytest.mark.parametrize(
    "way", ["cpu", "cpu, with buffers", "cpu, experts at once", "disk", "dispatch"]
)


@each_way
@torch.no_grad()
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_an_offloaded_mixture_gives_the_same_bits(kind, static, way, tmp_path):
    model = tiny_model(kind).to(BF16)
    ng.quantize_model(model, activations="nvfp4" if static else None)
    held = model.model.layers[0].mlp.experts
    if static:
        state = {
            f"{n}.input_scale_e2m1_16_e4m3": 0.01 + torch.rand(4) / 99 for n in ("gate_up", "down")
        }
        held.load_state_dict(held.state_dict() | state)
    right = model(IDS).logits
    offloaded(model, way, tmp_path)
    for _ in range(2):
        assert_same(model(IDS).logits, right)
        assert held.down.weight.is_meta


@each_way
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_converting_an_offloaded_model_for_training(kind, way, tmp_path):
    model = tiny_model(kind)
    twin = copy.deepcopy(model)
    ng.convert_for_training(twin, "fp8_delayed")
    offloaded(model, way, tmp_path)
    before = model(IDS).logits
    with pytest.raises(ValueError, match="offloaded"):
        ng.convert_for_training(model, "fp8_delayed")
    assert_same(model(IDS).logits, before)
    right = twin(IDS).logits
    assert_near(offloaded(twin, way, tmp_path / "twin")(IDS).logits, right)


@pytest.mark.gpu
@torch.no_grad()
def test_experts_offloaded_from_a_gpu_give_the_same_bits():
    accelerate, module = pytest.importorskip("accelerate"), experts(**STATIC)
    inputs = [each.cuda() for each in inputs_for(module)]
    right = copy.deepcopy(module).cuda()(*inputs)
    accelerate.cpu_offload(module, "cuda", offload_buffers=True)
    for _ in range(2):
        assert_same(module(*inputs), right)
