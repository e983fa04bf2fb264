"""`quantize_model` on real architectures: shared scales, heads, routers and accelerate's hooks."""

import copy
import pickle

import pytest
import torch
import transformers
from model_support import tiny_model
from support import assert_same, assert_same_bytes
from torch import nn

import narrowgemm as ng

IDS = torch.arange(3, 15).view(2, 6)
SMALL = {"vocab_size": 48, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def of_unlike_sizes(names, in_features=32):
    model = nn.ModuleDict({name: nn.Linear(in_features, 16) for name in names})
    for index, layer in enumerate(model.values()):
        layer.weight.data *= 1.7**index
    return model


def partition(model):
    """The layers' last names, gathered by global scale."""
    groups = {}
    for name, layer in model.named_modules():
        if isinstance(layer, ng.nn.Linear):
            groups.setdefault(layer.packed.global_scale.item(), []).append(name.rpartition(".")[2])
    return sorted(" ".join(sorted(group)) for group in groups.values())


@pytest.mark.parametrize(
    "groups",
    [
        ["k_proj q_proj v_proj", "o_proj"],
        ["down_proj", "gate_proj up_proj"],
        ["w1 w3", "w2"],
        ["c_proj", "w1 w2"],
        ["dense", "key query value"],
        ["in_proj_a in_proj_b", "in_proj_qkv in_proj_z", "out_proj"],
        ["g_proj kv_a_proj_with_mqa q_a_proj", "kv_b_proj", "q_b_proj"],
        ["wkv_a_with_mqa wq_a", "wo"],
        ["b_proj f_a_proj g_proj k_proj q_proj v_proj", "o_proj"],
        ["weights_proj wk", "wq_b"],
    ],
    ids=lambda groups: groups[0],
)
def test_layers_that_servers_fuse_share_a_global_scale(groups):
    names = " ".join(groups).split()
    shared, apart = of_unlike_sizes(names), of_unlike_sizes(names)
    ng.quantize_model(shared)
    ng.quantize_model(apart, share_scales=False)
    assert partition(shared) == groups
    assert partition(apart) == sorted(names)


@pytest.mark.parametrize("rule", ["amax", "mse", "four_over_six"])
def test_siblings_get_the_bytes_of_their_fused_matrix(rule):
    model = of_unlike_sizes(["q_proj", "k_proj", "v_proj"])
    fused = ng.quantize(
        torch.cat([each.weight for each in model.values()]), "nvfp4", scale_rule=rule
    )
    ng.quantize_model(model, scale_rule=rule)
    for index, layer in enumerate(model.values()):
        assert_same_bytes(layer.packed, fused[16 * index : 16 * (index + 1)])


def test_sharing_follows_ties_and_stops_at_another_input_size():
    first, second = of_unlike_sizes(["q_proj", "k_proj"]), of_unlike_sizes(["q_proj", "k_proj"])
    second.q_proj.weight, second["v_proj"] = first.q_proj.weight, nn.Linear(64, 16)
    model = nn.ModuleList([first, second])
    ng.quantize_model(model)
    assert partition(model) == ["k_proj k_proj q_proj q_proj", "v_proj"]


def test_layers_of_any_name_share_a_scale_if_they_read_one_tensor():
    config = transformers.T5Config(d_model=32, d_ff=32, feed_forward_proj="gated-gelu")
    block = transformers.models.t5.modeling_t5.T5DenseGatedActDense(config)
    ng.quantize_model(block)
    assert partition(block) == ["wi_0 wi_1", "wo"]
    chained = transformers.models.clip.modeling_clip.CLIPMLP(
        transformers.CLIPTextConfig(hidden_size=32, intermediate_size=32)
    )
    ng.quantize_model(chained)
    assert partition(chained) == ["fc1", "fc2"]


@pytest.mark.parametrize(
    ("kind", "task", "heads"),
    [
        ("llama", "SequenceClassification", ["score"]),
        ("llama", "QuestionAnswering", ["qa_outputs"]),
        ("bert", "SequenceClassification", ["bert.pooler.dense", "classifier"]),
        ("distilbert", "SequenceClassification", ["pre_classifier", "classifier"]),
        ("roberta", "SequenceClassification", ["classifier.dense", "classifier.out_proj"]),
        ("bert", "TokenClassification", ["classifier"]),
    ],
)
def test_a_tasks_head_is_left_for_peft_to_train(kind, task, heads):
    peft = pytest.importorskip("peft")
    sizes = SMALL | {"intermediate_size": 32, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    report = ng.quantize_model(model)
    assert [name for name, reason in report.left.items() if "head" in reason] == heads
    types = {"S": "SEQ_CLS", "Q": "QUESTION_ANS", "T": "TOKEN_CLS"}
    lora = peft.LoraConfig(task_type=types[task[0]], target_modules=[next(iter(report.converted))])
    adapted = peft.get_peft_model(model, lora)
    adapted(input_ids=IDS)[0].sum().backward()
    trained = [name for name, each in adapted.named_parameters() if each.grad is not None]
    assert any("modules_to_save" in name for name in trained)


def test_a_name_makes_a_head_or_a_router_only_in_its_place():
    model = of_unlike_sizes(["classifier", "gate"])
    model["mixture"] = of_unlike_sizes(["gate", "shared_expert_gate", "experts"])
    report = ng.quantize_model(model)
    assert list(report.converted) == ["classifier", "gate", "mixture.experts"]
    assert set(report.left.values()) == {"it is a router"}


def test_a_state_dict_with_a_packed_head_loads_whole():
    def classifier():
        config = transformers.LlamaConfig(**SMALL, intermediate_size=32, pad_token_id=0)
        model = transformers.LlamaForSequenceClassification(config).eval()
        ng.quantize_model(model, "nvfp4", "mxfp8")
        return model

    stored, fresh = classifier(), pickle.loads(pickle.dumps(classifier()))
    fresh.load_state_dict(stored.state_dict())
    assert type(fresh.score) is nn.Linear
    ng.quantize_model(stored.score, "nvfp4", "mxfp8")
    fresh.load_state_dict(stored.state_dict())
    assert_same(fresh(IDS).logits, stored(IDS).logits)


@torch.no_grad()
def test_rwkv_may_still_rescale_its_weights():
    model = transformers.RwkvForCausalLM(transformers.RwkvConfig(**SMALL, rescale_every=1)).eval()
    twin = copy.deepcopy(model)
    for name in ng.quantize_model(model, "mxfp8").converted:
        twin.get_submodule(name).weight.copy_(model.get_submodule(name).packed.dequantize())
    torch.testing.assert_close(model(IDS).logits, twin(IDS).logits, rtol=1e-4, atol=1e-4)


def hooked(how, model, folder):
    accelerate = pytest.importorskip("accelerate")
    if how == "cpu":
        return accelerate.cpu_offload(model, "cpu")
    if how == "disk":
        return accelerate.disk_offload(model, folder, "cpu")
    if how == "whole blocks":
        blocks = [type(model.model.layers[0]).__name__]
        return accelerate.cpu_offload(model, "cpu", preload_module_classes=blocks)
    places = dict.fromkeys(dict(model.model.named_children()), "cpu") | {"layers": "disk"}
    places = {f"model.{name}": place for name, place in places.items()} | {"lm_head": "cpu"}
    return accelerate.dispatch_model(model, places, offload_dir=folder)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@pytest.mark.parametrize("how", ["cpu", "disk", "whole blocks", "device map"])
@torch.no_grad()
def test_a_model_under_accelerates_hooks_is_packed(kind, how, tmp_path):
    plain = tiny_model(kind)
    model = hooked(how, copy.deepcopy(plain), tmp_path / "offload")
    assert ng.quantize_model(model).converted == ng.quantize_model(plain).converted
    for _ in range(2):
        assert_same(model(IDS).logits, plain(IDS).logits)
        assert model.model.layers[0].self_attn.q_proj.weight_e2m1.is_meta


@torch.no_grad()
def test_hooks_may_be_removed_before_or_after():
    accelerate = pytest.importorskip("accelerate")
    plain = tiny_model("qwen3_moe")
    before, after = [accelerate.cpu_offload(copy.deepcopy(plain), "cpu") for _ in range(2)]
    accelerate.hooks.remove_hook_from_submodules(before)
    for model in (plain, before, after):
        ng.quantize_model(model)
    accelerate.hooks.remove_hook_from_submodules(after)
    assert_same(before(IDS).logits, plain(IDS).logits)
    assert_same(after(IDS).logits, plain(IDS).logits)
