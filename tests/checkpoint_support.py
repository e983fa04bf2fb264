"""Checkpoints laid out by hand, as each exporter does, and tiny transformers models."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import E4M3, ROOT

import narrowgemm as ng

GOLDEN = ROOT.parent / "shared" / "golden" / "checkpoints"
GOLDEN_NAMES = [
    "ct_fp8_channel",
    "ct_fp8_tensor",
    "ct_mxfp4",
    "ct_nvfp4",
    "deepseek_fp8_block",
    "gptoss_mxfp4",
    "modelopt_fp8",
    "modelopt_nvfp4",
    "modelopt_nvfp4_moe",
]
on_each_golden = pytest.mark.parametrize("golden", GOLDEN_NAMES)
needs_golden = pytest.mark.skipif(not GOLDEN.is_dir(), reason="the golden checkpoints are absent")
INDEX = "model.safetensors.index.json"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}


def compressed(packing, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "symmetric": True} | weights}
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "config_groups": {"group_0": group | {"input_activations": inputs}},
        "ignore": ["lm_head"],
    }


COMPRESSED_NVFP4 = compressed(
    "nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16
)


def modelopt_layer(layer, weight):
    return {
        f"{layer}.weight": weight.data,
        f"{layer}.weight_scale": weight.scale.view(E4M3),
        f"{layer}.weight_scale_2": weight.global_scale,
    }


def write_checkpoint(folder, tensors, quantization, shards=1, **config):
    """With several shards, a layer's parts are dealt out among them."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config |= {} if quantization is None else {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    weight_map = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        save_file({k: v for k, v in tensors.items() if weight_map[k] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    return folder


def edit_json(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def values(tensors):
    return {
        name: each.dequantize() if isinstance(each, ng.ScaledTensor) else each
        for name, each in tensors.items()
    }


def assert_same_values(actual, expected):
    torch.testing.assert_close(values(actual), values(expected), rtol=0, atol=0)


_ODD = [None, True, 0, -1, 4, 8, 32, 1.5, 10**30, "", "x\0", "\ud800", "fp8", "mxfp4", "tensor"]
_ODD += [
    "group",
    "channel",
    "FP8",
    "re:(",
    "model-00002-of-00002.safetensors",
    [],
    [1, 16],
    [[]],
    {},
    {"a": None},
]


def mutated(document, rng):
    """One value anywhere in it is dropped, renamed or replaced."""
    document = copy.deepcopy(document)
    places, pending = [], [document]
    while pending:
        holder = pending.pop()
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            pending += [holder[key]] * isinstance(holder[key], dict | list)
    holder, key = rng.choice(places)
    if rng.random() < 0.7:
        holder[key] = rng.choice(_ODD)
    elif (value := holder.pop(key)) and isinstance(holder, dict) and rng.random() < 0.5:
        holder[key + "s"] = value
    return document


_SIZES = {
    "vocab_size": 48,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_MIXTURE = {"num_local_experts": 3, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "num_hidden_layers": 2},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": _MIXTURE | {"head_dim": 32},
    "granitemoe": _MIXTURE,
    "mixtral": _MIXTURE,
    "gpt2": {},
}


def tiny_model(architecture, dtype=torch.float32, **changes):
    import transformers

    config = transformers.AutoConfig.for_model(
        architecture, **_SIZES | ARCHITECTURES.get(architecture, {}) | changes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model


@torch.no_grad()
def logits(model):
    tokens = torch.arange(3, 15, device=model.device).view(2, 6)
    return model(tokens).logits.float().cpu()


def packed_formats(model):
    kinds = (ng.nn.Linear, ng.nn.GroupedLinear, ng.nn.Embedding)
    return {name: str(m.format) for name, m in model.named_modules() if isinstance(m, kinds)}
