"""Tiny models, and their float twins that hold a packed model's exact values."""

import copy
import re

import torch

import narrowgemm as ng
from narrowgemm.formats.format import as_format
from narrowgemm.formats.rules import model_rule

_SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2}
_OPTIONS = {
    "llama": _SIZES | {"tie_word_embeddings": True},
    "qwen3_moe": _SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": _SIZES | _MIXTURE,
    "granitemoe": _SIZES | _MIXTURE,
    "gpt_oss": _SIZES | _MIXTURE | {"swiglu_limit": 2.0},
    "gpt2": _SIZES | {"n_positions": 16},
}


def tiny_model(kind):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **_OPTIONS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    return model


def _fused_name(name):
    return re.sub("(gate|up)_proj$", "gate_up_proj", re.sub(r"\b[qkv]_proj$", "qkv_proj", name))


def as_in_a_model(weight, format="nvfp4"):
    return ng.quantize(weight, format, scale_rule=model_rule(as_format(format)))


def rounded_twin(model, report, format):
    """A copy of the float `model`, with the weights that `report` lists rounded to `format`."""
    twin = copy.deepcopy(model)
    fused = {
        name: [other for other in report.converted if _fused_name(other) == _fused_name(name)]
        for name in report.converted
    }
    for name in report.converted:
        if len(fused[name]) > 1:
            parts = [model.get_submodule(each).weight.data for each in fused[name]]
            rounded = as_in_a_model(torch.cat(parts), format).dequantize().split([*map(len, parts)])
            twin.get_submodule(name).weight.data.copy_(rounded[fused[name].index(name)])
            continue
        module = twin.get_submodule(name)
        transposed = getattr(module, "is_transposed", type(module).__name__ == "Conv1D")
        for key, weight in module.named_parameters():
            if not key.endswith("bias"):
                values = weight.data.mT if transposed else weight.data
                values.copy_(as_in_a_model(values, format).dequantize())
    return twin


def assert_near(actual, expected, tolerance=2e-5):
    """In norm. The default is the figure of an exact product with an fp32 result."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()
