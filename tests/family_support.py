"""A tiny model of each family, and what the command and transformers' own loader make of it."""

import json

import torch
import transformers
from plain_transformers import outputs
from support import BF16
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.cli.app import app

TOKENS = {"vocab_size": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
BLOCKS |= {"num_attention_heads": 2}
DECODER = TOKENS | BLOCKS | {"num_key_value_heads": 2, "head_dim": 32}
# Every expert takes every token, so that rounding cannot change the routing.
MIXTURE = DECODER | {"num_local_experts": 2, "num_experts_per_tok": 2}
QWEN = DECODER | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WHISPER = {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 8, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 96}
VISION = BLOCKS | {"image_size": 16, "patch_size": 8}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 16}
FAMILIES = {
    "LlamaForCausalLM": DECODER | {"tie_word_embeddings": True},
    "LlamaForSequenceClassification": DECODER,
    "GPTNeoXForCausalLM": TOKENS | BLOCKS,
    "GPT2LMHeadModel": TOKENS | BLOCKS,
    "BertForMaskedLM": TOKENS | BLOCKS,
    "ViTForImageClassification": VISION,
    "WhisperForConditionalGeneration": TOKENS | WHISPER,
    "T5ForConditionalGeneration": TOKENS | {"d_model": 64, "d_ff": 96, "num_layers": 1, "d_kv": 8},
    "MambaForCausalLM": TOKENS | {"hidden_size": 64, "num_hidden_layers": 1},
    "Gemma3ForConditionalGeneration": {
        "text_config": DECODER,
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "Qwen3MoeForCausalLM": QWEN,
    "Qwen2MoeForCausalLM": QWEN | {"shared_expert_intermediate_size": 32},
    "MixtralForCausalLM": MIXTURE,
    "PhimoeForCausalLM": MIXTURE | {"router_jitter_noise": 0.0},
    "GraniteMoeForCausalLM": MIXTURE,
    "GptOssForCausalLM": MIXTURE,
    "Llama4ForCausalLM": MIXTURE | {"intermediate_size_mlp": 96},
    "FalconForCausalLM": TOKENS | BLOCKS,
    "NemotronHForCausalLM": {k: v for k, v in QWEN.items() if k != "num_hidden_layers"}
    | MAMBA
    | {"layers_block_type": ["mamba", "attention", "moe"], "n_routed_experts": 2, "chunk_size": 8}
    | {"moe_shared_expert_intermediate_size": 32},
}
# Each of these serves a test or two.
RARE_FAMILIES = {
    "Dinov2Model": VISION,
    "CTRLLMHeadModel": {"vocab_size": 48, "n_embd": 64, "dff": 96, "n_layer": 1, "n_head": 2},
    "Zamba2ForCausalLM": TOKENS
    | BLOCKS
    | {"num_hidden_layers": 2, "layers_block_type": ["hybrid", "hybrid"], "adapter_rank": 32}
    | {"n_mamba_heads": 4, "mamba_d_state": 16, "chunk_size": 8, "use_mamba_kernels": False},
    "LlavaForConditionalGeneration": {
        "text_config": DECODER | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
        "image_token_index": 47,
        "vision_feature_layer": -1,
    },
    "Qwen2AudioForConditionalGeneration": {
        "text_config": DECODER | {"model_type": "qwen2"},
        "audio_config": {"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 2},
    },
    "Idefics3ForConditionalGeneration": {"text_config": DECODER, "vision_config": VISION},
    "GitForCausalLM": TOKENS | BLOCKS | {"vision_config": VISION},
    "CLIPModel": {"text_config": TOKENS | BLOCKS, "vision_config": VISION},
    "Gemma3ForCausalLM": DECODER,
    "BartForConditionalGeneration": TOKENS | WHISPER | {"scale_embedding": True},
}


def float_folder(folder, family, dtype=BF16, **changes):
    """Its matrices differ in size, so that a scale in the wrong place shows."""
    model_class = getattr(transformers, family)
    model = model_class(model_class.config_class(**(FAMILIES | RARE_FAMILIES)[family] | changes))
    for weight in model.parameters():
        if weight.ndim > 1 and weight.shape[-1] > 8:
            weight.data.normal_(0, weight.shape[-1] ** -0.5).mul_(0.5 + torch.rand(()))
    model.to(dtype).save_pretrained(folder)
    # Loading widens the few tensors that transformers keeps in fp32.
    model_class.from_pretrained(folder).save_pretrained(folder)
    return folder


def quantized(source, output, *options):
    words = ["quantize", str(source), "-o", str(output), "--json", *options]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def error_of(result, folder, activations=False):
    expected = outputs(ng.from_pretrained(folder, activations=activations))
    return ((result - expected).norm() / expected.norm()).item()


def opens(plain, folder, family, activations=False):
    """False if it raises. bf16 explains a few percent, and rounding FP8 inputs again a few more."""
    result = plain(folder, family)
    if isinstance(result, str):
        return False
    assert error_of(result, folder, activations) < (0.12 if activations else 0.04)
    return True
