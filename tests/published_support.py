"""Tiny replicas of published checkpoints, encoded and laid out without any of narrowgemm's code.

An encoder takes a matrix [N, K]. It returns its parts by suffix, and the values that they hold.
"""

import copy
import re

import torch
from support import BF16, E4M3

E8M0 = torch.float8_e8m0fnu
_MAGNITUDES = {
    "e2m1": [0, 0.5, 1, 1.5, 2, 3, 4, 6],
    "e2m3": [
        code / 8 if code < 8 else (1 + code % 8 / 8) * 2 ** (code // 8 - 1) for code in range(32)
    ],
    "e3m2": [
        code / 16 if code < 4 else (1 + code % 4 / 4) * 2 ** (code // 4 - 3) for code in range(32)
    ],
}


def _amax(matrix, tile):
    """Of each tile, and the function that spreads one value for each tile over the matrix."""
    rows, columns = {"tensor": matrix.shape, "row": (1, matrix.shape[1])}.get(tile, tile)
    padding = (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)
    tiles = torch.nn.functional.pad(matrix.abs(), padding).unfold(0, rows, rows)

    def spread(scale):
        wide = scale.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        return wide[: matrix.shape[0], : matrix.shape[1]]

    return tiles.unfold(1, columns, columns).amax((2, 3)), spread


def _nearest(x, element):
    """The codes, packed from the low bits of the first byte on, and their values."""
    magnitudes = torch.tensor(_MAGNITUDES[element])
    index = torch.bucketize(x.abs().contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2)
    codes, width = index + len(magnitudes) * (x < 0), len(magnitudes).bit_length()
    bits = (codes[..., None] >> torch.arange(width) & 1).reshape(len(x), -1, 8)
    return (bits << torch.arange(8)).sum(-1).byte(), magnitudes[index].copysign(x)


def _exponents(scale, dtype):
    return (scale.log2() + 127).byte().view(dtype)


def fp8(tile, scale=".weight_scale", dtype=torch.float32, shape=None, data=".weight"):
    """A `dtype` of one byte stores powers of two. `shape` may be a function of the scales'."""

    def encode(matrix):
        amax, spread = _amax(matrix, tile)
        is_byte = dtype.itemsize == 1
        scales = (amax / 448).log2().ceil().exp2() if is_byte else (amax / 448).to(dtype)
        codes = (matrix / spread(scales)).clamp(-448, 448).to(E4M3)
        stored = _exponents(scales, dtype) if is_byte else scales
        if shape is not None:
            stored = stored.reshape(shape(*stored.shape) if callable(shape) else shape)
        return {data: codes, scale: stored}, codes.float() * spread(scales)

    return encode


def mx(element="e2m1", scale=".weight_scale", data=".weight", dtypes=(torch.uint8, torch.uint8)):
    def encode(matrix):
        amax, spread = _amax(matrix, (1, 32))
        scales = (amax / _MAGNITUDES[element][-1]).log2().ceil().exp2()
        codes, values = _nearest(matrix / spread(scales), element)
        parts = {data: codes.view(dtypes[0]), scale: _exponents(scales, dtypes[1])}
        return parts, values * spread(scales)

    return encode


def nvfp4(whole=".weight_scale_2", scale=".weight_scale", data=".weight", group=16, divides=False):
    """With no name for the global scale, there is none."""

    def encode(matrix):
        amax, spread = _amax(matrix, (1, group))
        multiplier = amax.max() / (6 * 448) if whole else torch.tensor(1.0)
        stored = multiplier.reciprocal().reshape(1) if divides else multiplier
        multiplier = stored.reciprocal() if divides else multiplier
        scales = (amax / 6 / multiplier).clamp(2**-9, 448).to(E4M3)
        codes, values = _nearest(matrix / (spread(scales) * multiplier), "e2m1")
        parts = {data: codes, scale: scales} | ({whole: stored} if whole else {})
        return parts, values * (spread(scales) * multiplier)

    return encode


def compressed_nvfp4():
    return nvfp4(".weight_global_scale", data=".weight_packed", divides=True)


def with_factors(matrix):
    """NVFP4 with a factor on each column, as AWQ leaves it."""
    factors = torch.rand(matrix.shape[1]) + 0.5
    parts, values = nvfp4()(matrix / factors)
    return parts | {".pre_quant_scale": factors}, values * factors


def beside(encode, **extra):
    """Also stores these values, each under a dot and its keyword."""

    def with_extra(matrix):
        parts, values = encode(matrix)
        return parts | {f".{name}": torch.as_tensor(each) for name, each in extra.items()}, values

    return with_extra


def swizzled(encode, suffix):
    """Puts the scales where Blackwell reads them, in the shape that torchao gives that buffer."""

    def with_swizzle(matrix):
        parts, values = encode(matrix)
        rows, columns = parts[suffix].shape
        tall, wide = -(-rows // 128), -(-columns // 4)
        r, c = torch.arange(rows)[:, None], torch.arange(columns)
        places = (r // 128 * wide + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
        buffer = torch.full((tall * wide * 512,), 0xFF, dtype=torch.uint8)
        buffer[places] = parts[suffix].view(torch.uint8)
        return parts | {suffix: buffer.view(parts[suffix].dtype).view(32 * tall, 16 * wide)}, values

    return with_swizzle


def uneven(*shape):
    """Its size varies by row and by column, so that a misplaced scale shows."""
    rows, columns = torch.rand(*shape[:-1], 1) + 0.5, torch.rand(shape[-1]) + 0.5
    return (torch.randn(shape) * rows * columns * shape[-1] ** -0.5).to(BF16).float()


def encoded(views, rules):
    """The tensors to store. Each weight that a pattern of `rules` finds is rounded in place."""
    tensors = {}
    for name, view in views.items():
        layer = name.removesuffix(".weight")
        found = [encode for pattern, encode in rules.items() if re.search(pattern, layer)]
        if not found or view.ndim < 2 or name.endswith("bias"):
            tensors[name] = view.contiguous()
            continue
        results = [found[0](matrix.clone()) for matrix in (view if view.ndim == 3 else [view])]
        view.copy_(torch.stack([values for _, values in results]).view_as(view))
        for suffix in results[0][0]:
            parts = [each[suffix] for each, _ in results]
            tensors[layer + suffix] = (
                torch.stack(parts) if view.ndim == 3 else parts[0]
            ).contiguous()
    return tensors


def n_last(tensors):
    """Each stack of experts, and of their scales, transposed."""
    return {
        name: each.mT.contiguous() if ".experts." in name and each.ndim == 3 else each
        for name, each in tensors.items()
    }


def renamed(tensors, *pairs):
    for old, new in pairs:
        tensors = {re.sub(old, new, name): each for name, each in tensors.items()}
    return tensors


def float_model(config):
    import transformers

    torch.manual_seed(0)
    entries = copy.deepcopy(config)
    parsed = transformers.CONFIG_MAPPING[entries["model_type"]].from_dict(entries)
    model = getattr(transformers, config["architectures"][0])(parsed).float().eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim > 1 and tensor.shape[-1] > 8:
            tensor.copy_(uneven(*tensor.shape))
        elif tensor.is_floating_point() and ("bias" in name or "norm" in name):
            tensor.add_(0.1 * torch.randn(tensor.shape))
    return model


def with_k_last(model):
    """Views of the model's own memory, in which every stack of experts has K last."""
    views = model.state_dict()
    for name, module in model.named_modules():
        if getattr(module, "is_transposed", type(module).__name__ == "Llama4TextExperts"):
            stacks = [key for key in views if key.startswith(name) and views[key].ndim == 3]
            views |= {key: views[key].mT for key in stacks}
    return views


def one_by_one(model, gate="gate_proj", up="up_proj", down="down_proj", interleaved=False):
    """The same views, with each stack cut into experts. An `up` of None stays with gate."""
    projections = {
        "gate_up_proj": list(filter(None, (gate, up))),
        "up_proj": [up],
        "down_proj": [down],
    }
    views = {}
    for name, tensor in with_k_last(model).items():
        module, _, last = name.rpartition(".")
        if not module.endswith(".experts"):
            views[name] = tensor
            continue
        names, kind = (
            projections[last.removesuffix("_bias")],
            "bias" if tensor.ndim == 2 else "weight",
        )
        for expert, whole in enumerate(tensor):
            count = len(names)
            parts = [whole[i::count] for i in range(count)] if interleaved else whole.chunk(count)
            views |= {f"{module}.{expert}.{n}.{kind}": p for n, p in zip(names, parts, strict=True)}
    return views


# Each exporter's `quantization_config`.

FP8_TILES = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
FP8_STATIC = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
MXFP8 = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
FBGEMM = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}


def modelopt(algorithm, **entries):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | entries


def quark_step(dtype, qscheme="per_group", **entries):
    groups = (
        {"group_size": 32, "scale_format": "e8m0", "ch_axis": -1} if qscheme == "per_group" else {}
    )
    return {"dtype": dtype, "qscheme": qscheme, "is_dynamic": False} | groups | entries


def quark(weight, inputs=None, **entries):
    layer = {"weight": weight, "input_tensors": inputs, "output_tensors": None, "bias": None}
    export = {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"}
    return {"quant_method": "quark", "global_quant_config": layer, "export": export} | entries


def torchao_class(name, **options):
    return {"_type": name, "_version": 2, "_data": options}


def torchao(name, **options):
    return {"quant_method": "torchao", "quant_type": {"default": torchao_class(name, **options)}}


# Tiny configs. Every expert takes every token, so that rounding an input cannot change the routing.

_TOKENS = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_BLOCKS = _TOKENS | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
_BLOCKS |= {"num_attention_heads": 2, "tie_word_embeddings": False}
_DENSE = _BLOCKS | {"num_key_value_heads": 2, "head_dim": 32}
_LOCAL = _DENSE | {"num_local_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_ROUTED = _DENSE | {"n_routed_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_QWEN = _DENSE | {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_LATENT = {key: each for key, each in _ROUTED.items() if key != "head_dim"}
_LATENT |= {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
_LATENT |= {"v_head_dim": 32, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [6, 6, 4]}


def _config(model_type, architecture, entries, **more):
    return entries | more | {"model_type": model_type, "architectures": [architecture]}


def _multimodal(model_type, architecture, text, tower, **more):
    parts = {"text_config": text, "vision_config": tower, "tie_word_embeddings": False}
    return _config(model_type, architecture, parts, **more)


CONFIGS = {
    "llama": _config("llama", "LlamaForCausalLM", _DENSE),
    "falcon": _config("falcon", "FalconForCausalLM", _BLOCKS, bias=True),
    "qwen3_moe": _config("qwen3_moe", "Qwen3MoeForCausalLM", _QWEN),
    "deepseek_v3": _config("deepseek_v3", "DeepseekV3ForCausalLM", _LATENT),
    "deepseek_v4": _config(
        "deepseek_v4",
        "DeepseekV4ForCausalLM",
        _ROUTED | {"num_key_value_heads": 1, "head_dim": 64, "qk_rope_head_dim": 16},
        q_lora_rank=64,
        o_lora_rank=64,
        o_groups=2,
        num_hash_layers=0,
        compress_ratios=[0],
    ),
    "minimax_m2": _config("minimax_m2", "MiniMaxM2ForCausalLM", _LOCAL, rotary_dim=16),
    "gpt_oss": _config("gpt_oss", "GptOssForCausalLM", _LOCAL, intermediate_size=64),
    # Its tokens choose one expert, since the packed module must find that choice by itself.
    "llama4": _config(
        "llama4_text", "Llama4ForCausalLM", _LOCAL, num_experts_per_tok=1, intermediate_size=32
    ),
    "nemotron_h": _config(
        "nemotron_h",
        "NemotronHForCausalLM",
        {key: each for key, each in _ROUTED.items() if key != "num_hidden_layers"},
        layers_block_type=["mamba", "moe", "attention"],
        mamba_num_heads=4,
        mamba_head_dim=32,
        n_groups=1,
        ssm_state_size=16,
        chunk_size=8,
        moe_shared_expert_intermediate_size=32,
    ),
    "qwen3_vl_moe": _multimodal(
        "qwen3_vl_moe",
        "Qwen3VLMoeForConditionalGeneration",
        _QWEN | {"moe_intermediate_size": 32, "rope_parameters": _SECTIONS},
        _QWEN_TOWER | {"out_hidden_size": 64, "deepstack_visual_indexes": []},
    ),
    "mistral4": _multimodal(
        "mistral3",
        "Mistral3ForConditionalGeneration",
        _LATENT | {"model_type": "mistral4"},
        _TOWER | {"model_type": "pixtral", "head_dim": 16},
    ),
    "kimi_k25": _multimodal(
        "kimi_k25",
        "Kimi_K25ForConditionalGeneration",
        _LATENT | {"model_type": "deepseek_v3"},
        _TOWER,
        projection_hidden_size=32,
    ),
    "minimax_m3": _multimodal(
        "minimax_m3_vl",
        "MiniMaxM3SparseForConditionalGeneration",
        _LOCAL | {"shared_intermediate_size": 96, "rotary_dim": 16, "mlp_layer_types": ["sparse"]},
        _TOWER,
        projector_hidden_size=32,
    ),
    "step": _multimodal(
        "step3p7",
        "Step3p7ForConditionalGeneration",
        _ROUTED
        | {"share_expert_dim": 32, "mlp_layer_types": ["sparse"], "num_local_experts": 3}
        | {"swiglu_limits": [1.0], "sliding_window": 8},
        _TOWER,
    ),
    "ernie_vl": _multimodal(
        "ernie4_5_vl_moe",
        "Ernie4_5_VLMoeForConditionalGeneration",
        _DENSE
        | {"moe_num_experts": 2, "moe_k": 2, "moe_intermediate_size": [64, 32]}
        | {"mlp_layer_types": ["sparse"], "rope_parameters": _SECTIONS},
        _QWEN_TOWER,
    ),
    "inkling": _multimodal(
        "inkling_mm_model",
        "InklingForConditionalGeneration",
        _ROUTED
        | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_head_dim": 32}
        | {"mlp_layer_types": ["sparse"], "rel_extent": 16},
        {"text_hidden_size": 64, "hidden_size": 32, "num_hidden_layers": 4, "patch_size": 4},
        audio_config={"text_hidden_size": 64, "n_mel_bins": 2, "mel_vocab_size": 4},
    ),
    "qwen4_exp": _config(
        "qwen4_exp_text",
        "Qwen4ExpForCausalLM",
        _QWEN | {"shared_expert_intermediate_size": 32, "layer_types": ["linear_attention"]},
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        hc_lowrank=16,
        ple_layer_ids=[1],
        heads_per_ngram=2,
        ngram_vocab_size_base=20,
        split_ngram_parts=2,
    ),
    "ergo": _config(
        "ergo", "ErgoForCausalLM", _QWEN, num_dense_blocks=0, shared_intermediate_size=32
    ),
}


def is_available(family):
    """Older releases of transformers lack the newer families."""
    import transformers

    return hasattr(transformers, CONFIGS[family]["architectures"][0])


@torch.no_grad()
def text_logits(model):
    return model(input_ids=torch.arange(3, 17).view(2, 7), use_cache=False).logits
