"""Tiny models of each family that adapters reach differently, packed and as float twins."""

import copy

import pytest
import torch
from checkpoint_support import tiny_model
from model_support import as_in_a_model, rounded_twin

import narrowgemm as ng

peft = pytest.importorskip("peft")
IDS = torch.arange(3, 19).view(2, 8)

_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
_CHANGES = {
    "llama": {"num_hidden_layers": 1},
    # Square stacks, whose shapes cannot say which way round they are.
    "gpt_oss": {"intermediate_size": 64, "swiglu_limit": 2.0},
    "nemotron_h": _ROUTED
    | {"layers_block_type": ["attention", "moe"], "num_hidden_layers": 2, "head_dim": 32}
    | {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 32},
    # Its stacks have N last, and nothing in the module tells PEFT so.
    "llama4_text": {"num_local_experts": 3, "num_experts_per_tok": 1, "head_dim": 32},
    # Its shared experts are Linear layers that have the routed ones' names.
    "deepseek_v3": _ROUTED
    | {"moe_intermediate_size": 32, "first_k_dense_replace": 0, "num_key_value_heads": 2}
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
    | {"v_head_dim": 16},
}
MIXTURES = ["qwen3_moe", "mixtral", "gpt_oss", "granitemoe", "nemotron_h", "deepseek_v3"]
MIXTURES += ["llama4_text"]


def float_model(family, dtype=torch.float32, **changes):
    return tiny_model(family, dtype, **_CHANGES.get(family, {}) | changes)


def packed_model(family="llama", **options):
    model = float_model(family)
    ng.quantize_model(model, **options)
    return model


def packed_and_twin(family, format="mxfp4"):
    """The twin is the float model with the packed one's values."""
    source = float_model(family)
    model = copy.deepcopy(source)
    report = ng.quantize_model(model, format)
    twin = rounded_twin(source, report, format)
    if family == "llama4_text":
        for name, stack in source.named_parameters():
            if stack.ndim == 3:
                twin.get_parameter(name).data.mT.copy_(as_in_a_model(stack.mT, format).dequantize())
    return model, twin


def stacks_of(family):
    first = "up_proj" if family == "nemotron_h" else "gate_up_proj"
    return [f"experts.{first}", "experts.down_proj"]


def lora(modules=(), parameters=None, **options):
    """Its B is not zero, so it changes the model before any training."""
    modules = modules if isinstance(modules, str) else list(modules)
    options = {"r": 4, "lora_alpha": 6, "init_lora_weights": False} | options
    return peft.LoraConfig(target_modules=modules, target_parameters=parameters, **options)


def adapted(model, *targets, **options):
    torch.manual_seed(2)
    return peft.get_peft_model(model, lora(*targets, **options))


def perturbed(model):
    """As after training: every tensor that the adapter trains has moved."""
    torch.manual_seed(3)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits


def gradients(model):
    ids = IDS.to(model.device)
    model(ids, labels=ids).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
