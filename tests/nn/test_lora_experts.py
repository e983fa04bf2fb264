"""PEFT's `target_parameters`, on packed experts and packed Linear layers."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from adapter_support import (
    IDS,
    MIXTURES,
    adapted,
    float_model,
    gradients,
    logits,
    lora,
    packed_and_twin,
    packed_model,
    peft,
    perturbed,
    stacks_of,
)
from model_support import assert_near
from safetensors.torch import load_file
from support import assert_same, on_each_device, python_environment
from torch.utils._python_dispatch import TorchDispatchMode

import narrowgemm as ng
from narrowgemm.integrations.peft import extensions
from narrowgemm.parallel.expert_style import ShardedExperts

STACKS = stacks_of("qwen3_moe")


def saved_tensors(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "adapter_model.safetensors")


def assert_alike(model, twin, plain):
    """`plain` has the logits without an adapter, which must be far from both."""
    assert (logits(twin) - plain).norm() > 0.02 * plain.norm()
    assert_near(logits(model), logits(twin), 1e-4)


@pytest.mark.parametrize("family", MIXTURES)
def test_an_adapter_moves_between_the_float_and_the_packed_model(family, tmp_path):
    model, twin = packed_and_twin(family)
    plain, targets = logits(twin), (["o_proj"], stacks_of(family))
    on_float = perturbed(adapted(copy.deepcopy(twin), *targets, bias="all"))
    on_packed = perturbed(adapted(copy.deepcopy(model), *targets, bias="all"))
    saved = [saved_tensors(on_float, tmp_path / "a"), saved_tensors(on_packed, tmp_path / "b")]
    assert len({frozenset((k, v.shape, v.dtype) for k, v in each.items()) for each in saved}) == 1
    strict = {"strict_adapter_check": "error"}
    assert_alike(peft.PeftModel.from_pretrained(model, tmp_path / "a", **strict), on_float, plain)
    assert_alike(peft.PeftModel.from_pretrained(twin, tmp_path / "b", **strict), on_packed, plain)


@on_each_device
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h", "llama4_text"])
def test_gradients_are_those_of_the_float_model(family, device):
    targets = ["o_proj"], stacks_of(family)
    model, twin = [adapted(each, *targets) for each in packed_and_twin(family, "nvfp4")]
    actual, expected = gradients(model.to(device)), gradients(twin)
    assert len(actual) == 6 and actual.keys() == expected.keys()
    for name, gradient in actual.items():
        assert_near(gradient, expected[name], 1e-3)


@pytest.mark.parametrize(
    ("family", "modules", "parameters", "options"),
    [
        ("qwen3_moe", "all-linear", None, {}),
        ("mixtral", "all-linear", None, {}),
        ("mixtral", ["w1", "w2", "w3"], None, {}),
        ("deepseek_v3", ["gate_proj", "up_proj", "down_proj"], None, {}),
        ("qwen3_moe", [], STACKS[:1], {"use_rslora": True}),
        ("gpt_oss", [], STACKS[1:], {"r": 1}),
        ("qwen3_moe", [], STACKS, {"rank_pattern": {"down_proj": 3}}),
        ("llama", ["q_proj"], ["down_proj.weight"], {}),
        ("gpt2", [], ["c_attn.weight", "c_proj.weight"], {}),
    ],
)
def test_any_way_to_name_the_targets_adapts_the_same_weights(family, modules, parameters, options):
    pair = packed_and_twin(family)
    plain = logits(pair[1])
    model, twin = [adapted(each, modules, parameters, **options) for each in pair]
    assert model.targeted_parameter_names == twin.targeted_parameter_names != []
    assert_alike(model, twin, plain)


def with_first_adapter(model, folder):
    wrapped = adapted(model, ["v_proj"])
    wrapped.load_adapter(folder, "second")
    wrapped.set_adapter("second")
    return wrapped


def injected(model, folder):
    peft.inject_adapter_in_model(peft.PeftConfig.from_pretrained(folder), model)
    peft.set_peft_model_state_dict(model, load_file(folder / "adapter_model.safetensors"))
    return model


def by_transformers(model, folder):
    model.load_adapter(str(folder))
    return model


def without_memory(model, folder):
    return peft.PeftModel.from_pretrained(model, folder, low_cpu_mem_usage=True)


def pickled(model, folder):
    return pickle.loads(pickle.dumps(peft.PeftModel.from_pretrained(model, folder)))


@pytest.mark.parametrize(
    "load", [with_first_adapter, injected, by_transformers, without_memory, pickled]
)
def test_each_way_of_loading_applies_the_whole_adapter(load, tmp_path):
    model, twin = packed_and_twin("qwen3_moe")
    plain, twin = logits(twin), adapted(twin, "all-linear")
    twin.save_pretrained(tmp_path)
    assert_alike(load(model, tmp_path), twin, plain)


def test_adapters_are_combined_switched_disabled_and_unloaded():
    model, twin = packed_and_twin("gpt_oss")
    plain, names = logits(model), list(model.state_dict())
    model, twin = [adapted(each, [], STACKS) for each in (model, twin)]
    for each in (model, twin):
        torch.manual_seed(4)
        each.add_adapter("other", lora([], STACKS, r=2))
    for active in (["default"], ["other"], ["default", "other"]):
        for each in (model, twin):
            each.base_model.set_adapter(active)
        assert_alike(model, twin, plain)
    with model.disable_adapter():
        assert_same(logits(model), plain)
    with pytest.raises(ValueError, match="mixed"):
        model.eval()(IDS, adapter_names=["default", "other"])
    base = model.unload()
    assert_same(logits(base), plain)
    assert list(base.state_dict()) == names


class LargestFloat(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
            self.size = max(self.size, result.numel() * (result.itemsize > 1))
        return result


def test_no_stack_is_widened():
    def largest_in_a_step(model):
        model = adapted(model, [], STACKS)
        with LargestFloat() as largest:
            gradients(model)
        return largest.size

    model = float_model("qwen3_moe", num_experts=16)
    smaller_stack = model.model.layers[0].mlp.experts.down_proj.numel()
    assert largest_in_a_step(copy.deepcopy(model)) >= smaller_stack
    ng.quantize_model(model)
    assert largest_in_a_step(model) < smaller_stack


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_the_same_gradients(reentrant):
    model = packed_model("qwen3_moe")
    expected = gradients(adapted(copy.deepcopy(model), [], STACKS))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    actual = gradients(adapted(model, [], STACKS).train())
    assert len(actual) == 4
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "autocasts", "activations"),
    [(torch.float32, True, None), (torch.bfloat16, False, None), (torch.bfloat16, False, "nvfp4")],
)
def test_an_adapter_on_experts_alone_learns(dtype, autocasts, activations, device):
    model = packed_model("qwen3_moe", activations=activations).to(device, dtype)
    model, ids = adapted(model, [], STACKS, init_lora_weights=True), IDS.to(device)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(12):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocasts):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.6 * losses[0]


def test_adapted_experts_compile_as_one_graph():
    experts = adapted(packed_model("gpt_oss"), [], STACKS).model.model.layers[0].mlp.experts
    inputs = torch.randn(3, 64), torch.tensor([[0, 1], [2, 7], [1, 2]]), torch.rand(3, 2)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_same(compiled(*inputs), experts(*inputs))


def test_an_adapted_model_can_be_packed():
    model, twin = adapted(float_model("gpt_oss"), [], STACKS), packed_and_twin("gpt_oss")[1]
    ng.quantize_model(model, "mxfp4")
    plain = logits(twin)
    assert_alike(model, adapted(twin, [], STACKS), plain)


def test_a_refused_merge_changes_nothing():
    model = adapted(packed_model("qwen3_moe", skip="q_proj"), ["q_proj"], STACKS)
    before, names = logits(model), list(model.state_dict())
    experts = model.model.model.layers[0].mlp.experts
    for merge in (model.merge_and_unload, model.merge_adapter, experts.merge):
        with pytest.raises(RuntimeError, match=r"dequantize_model.*--adapter"):
            merge()
    assert_same(logits(model), before)
    assert list(model.state_dict()) == names


def test_a_packed_module_in_modules_to_save_trains_as_a_float_copy(tmp_path):
    model, twin = packed_and_twin("qwen3_moe")
    plain = logits(model)
    model = perturbed(adapted(model, ["q_proj"], modules_to_save=["o_proj", "experts"]))
    model.save_pretrained(tmp_path)
    assert_alike(model, peft.PeftModel.from_pretrained(twin, tmp_path), plain)
    assert_same(logits(model.unload()), plain)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("modules", "options"),
    [
        (["embed_tokens", "lm_head"], {}),
        (["q_proj"], {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (["q_proj"], {"trainable_token_indices": [3, 9]}),
        (["embed_tokens"], {"ensure_weight_tying": True}),
        (["q_proj"], {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_an_adapter_on_a_packed_table_loads_in_the_float_model(modules, options, tmp_path):
    ng.save_pretrained(packed_model(include=["head", "embeddings"]), tmp_path / "base")
    model = ng.from_pretrained(tmp_path / "base")
    twin, plain = ng.dequantize_model(copy.deepcopy(model)), logits(model)
    model = perturbed(adapted(model, modules, **options))
    model.save_pretrained(tmp_path)
    twin = peft.PeftModel.from_pretrained(twin, tmp_path, strict_adapter_check="error")
    assert_alike(model, twin, plain)
    assert_alike(ng.from_pretrained(tmp_path), twin, plain)


def test_a_target_that_cannot_be_reached_is_refused():
    with pytest.raises(ValueError, match=r"names model.layers.0.mlp.experts.down_proj_bias"):
        adapted(packed_model("gpt_oss"), ["q_proj"], ["down_proj_bias"])


def test_sharded_experts_refuse_an_adapter():
    model = adapted(packed_model("qwen3_moe"), [], STACKS)
    model.model.model.layers[0].mlp.experts.get_base_layer().__class__ = ShardedExperts
    with pytest.raises(ValueError, match="ExpertParallel take no adapter"):
        logits(model)


def test_a_release_of_peft_that_we_cannot_extend_refuses_target_parameters(monkeypatch):
    tuner = peft.tuners.tuners_utils.BaseTuner
    model = packed_model("qwen3_moe")
    monkeypatch.setattr(tuner, "inject_adapter", tuner.inject_adapter)  # which restores it
    monkeypatch.setattr(extensions, "_EXTENSIONS", {("peft:LoraModel", "renamed"): None})
    extensions.extend_peft.__wrapped__()
    assert len(gradients(adapted(copy.deepcopy(model), ["q_proj"]))) == 2
    with pytest.raises(RuntimeError, match="this release of PEFT"):
        adapted(model, ["q_proj"], STACKS)


def test_peft_may_be_imported_after_the_model_is_packed():
    program = """
import sys, torch, narrowgemm as ng
experts = ng.nn.Experts(ng.nn.GroupedLinear(4, 64, 64), ng.nn.GroupedLinear(4, 32, 64))
assert "peft" not in sys.modules
import peft
config = peft.LoraConfig(target_modules=[], target_parameters=["down_proj"])
print(peft.get_peft_model(torch.nn.Sequential(experts), config).targeted_parameter_names)
"""
    environment = python_environment()
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert result.stdout.strip() == "['0.down_proj']", result.stderr
