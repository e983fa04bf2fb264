"""What models call their layers, and what follows from those names. This file is only data."""

from typing import NamedTuple

# Published configs whose `model_type` transformers lacks, and the type whose model they describe.
MODEL_TYPE_ALIASES = {"kimi_k2": "deepseek_v3"}

# Heads. They are left in float by default: they are the most sensitive layers, many loaders build
# them unquantised, and PEFT trains a task's head in full.

OUTPUT_HEADS = ("lm_head", "embed_out")
# These count only as children of a transformers model. Elsewhere, as in VGG, a `classifier` may
# hold most of the weights.
TASK_HEADS = ("score", "classifier", "pre_classifier", "qa_outputs", "pooler")

# Towers, which encode images or sound for a language model, and their projectors. They are left in
# float by default: they are small beside the language model, and servers build many unquantised.

LANGUAGE_MODELS = ("language_model", "llm")
# A language model only if it keeps a cache. CLIP has one that does not.
TEXT_MODEL = "text_model"
# In a transformers model, all that is beside the language model counts too, whatever its name.
TOWERS = (
    *("vision_tower", "visual", "vision_model", "vision_encoder", "vision_backbone", "vit", "vpm"),
    *("image_tower", "image_encoder", "video_tower", "protein_encoder"),
    *("audio_tower", "audio_model", "audio_encoder", "speech_encoder", "apm"),
    *("codec_model", "token2wav", "code2wav"),
    # Projectors.
    *("multi_modal_projector", "mm_projector", "visual_projection", "vision_projection", "mlp1"),
    *("aligner", "connector", "resampler", "perceiver_resampler", "audio_projection_layer"),
    *("vision_embed_tokens", "embed_tokens_extend", "embed_vision", "embed_audio"),
)

# Mixtures of experts.

EXPERTS = "experts"
# A module of one of these names is a router only if it has `EXPERTS` beside it.
ROUTERS = ("gate", "router", "shared_expert_gate")
# What a router or a config calls the number of experts that each token chooses.
TOP_K_NAMES = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "top_k")
GATE, UP, DOWN = "gate_proj", "up_proj", "down_proj"
GATE_UP = "gate_up_proj"  # the two as one matrix
# What checkpoints call the projections of one expert. Quark keeps gpt-oss's gate and up together.
EXPERT_PROJECTIONS = {GATE: GATE, UP: UP, DOWN: DOWN, GATE_UP: GATE_UP}
EXPERT_PROJECTIONS |= {"w1": GATE, "w3": UP, "w2": DOWN}  # Mixtral's names
# What a module calls the stack of its experts' first matrices: gated, or not.
FIRST_STACKS = (GATE_UP, UP)
# What checkpoints call a stack that is stored whole. The last two are Inkling's names.
STORED_STACKS = (*FIRST_STACKS, DOWN, "w13_weight", "w2_weight")

# Subclasses of `torch.nn.Linear` whose own forward computes what the usual one does.
PLAIN_LINEARS = ("FalconLinear",)
# Those whose forward gives each equal share of the weight's rows its own input.
BLOCK_DIAGONAL_LINEARS = ("DeepseekV4GroupedLinear",)
# What a module of experts calls the size of a token, if its forward relies on that.
HIDDEN_SIZE_NAMES = ("hidden_size", "hidden_dim")

# For each class of module, the child whose weight it rewrites in place, which a packed weight
# does not allow. RWKV divides these by a power of two before inference.
REWRITTEN_CHILDREN = {"RwkvSelfAttention": "output", "RwkvFeedForward": "value"}
# Models whose forward replaces an fp32 buffer with a 16-bit one. compressed-tensors turns that
# assignment into a copy, so in transformers' own loader the buffer stays fp32, and a call raises.
RECASTING_MODEL_TYPES = ("ctrl",)

# Embeddings, which are left in float by default.

TOKEN_TABLE = "embed_tokens"
# For a checkpoint whose architecture is unknown, and whose names must tell all.
EMBEDDING_PATTERN = r"(embed\w*|_emb|wte|wpe|\bshared|_bias)$"
# Those of positions, of segments and of attention's biases, which are small.
OTHER_TABLE_PATTERN = r"pos|wpe|type|segment|bias|rel_|distance"

# What a checkpoint may hold although its model does not.

# Tables and masks that older releases of transformers stored, and that models now compute.
COMPUTED_TENSORS = (
    "inv_freq",
    "position_ids",
    "masked_bias",
    "causal_mask",
    "_float_tensor",
    "version",
)
# Parts of a base model that some of its heads leave out.
OPTIONAL_PARTS = ("pooler", "mtp")
# The config's count of draft layers, which DeepSeek and GLM number on from the model's own.
DRAFT_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


class Siblings(NamedTuple):
    """Layers of one parent that vLLM or SGLang fuse into one product, with one global scale."""

    members: tuple[str, ...]
    # The servers' name for the fused layer, where every model that has the members fuses them.
    fused: str | None = None
    # With a layer of this name beside them, the members play other parts.
    unless: str | None = None


# Rows that have a layer in common are joined. Sharing a scale more widely than a server needs is
# always right, so a row may cover several models.
SIBLINGS = (
    Siblings(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    Siblings(("query", "key", "value"), "qkv_proj"),
    Siblings((GATE, UP), "gate_up_proj"),
    Siblings(("w1", "w3"), "gate_up_proj"),
    Siblings(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj_with_mqa"),
    Siblings(("in_proj_qkv", "in_proj_z"), "in_proj_qkvz"),
    Siblings(("in_proj_b", "in_proj_a"), "in_proj_ba"),
    # Attention, under other names.
    Siblings(("q", "k", "v")),
    Siblings(("wq", "wk", "wv")),
    Siblings(("query_net", "key_net", "value_net")),
    Siblings(("linear_q", "linear_k", "linear_v")),
    Siblings(("key_proj", "value_proj")),
    Siblings(("wq_du", "wk_dv", "wv_dv", "wr_du", "attn_sink_proj", "gate_attn")),
    # Gated and linear attention, whose gates are fused with q, k and v.
    Siblings(("q_proj", "g_proj", "output_gate_proj", "a_proj", "b_proj", "f_proj")),
    Siblings(("q_proj", "f_a_proj", "forget_gate.f_a_proj", "g_a_proj")),
    Siblings(("f_b_proj", "forget_gate.f_b_proj", "g_b_proj")),
    # Multi-head latent attention.
    Siblings(("q_a_proj", "g_proj", "kv_proj")),
    Siblings(("wq_a", "wkv_a", "wkv_a_with_mqa", "wkv")),
    Siblings(("linear_q_down_proj", "linear_kv_proj")),
    Siblings(("linear_q_up_proj", GATE)),
    # The indexers and compressors of sparse attention.
    Siblings(("wk", "weights_proj")),
    Siblings(("wkv", "wgate")),
    Siblings(("kv_proj", GATE)),
    Siblings(("linear_wkv", "linear_wgate")),
    Siblings(("index_q_proj", "index_k_proj", "index_v_proj")),
    Siblings(("q_proj", "sparse_indexer_q", "sparse_indexer_k", "sparse_indexer_z")),
    Siblings(("key_value_projection", "key_gate_projection")),
    # Gated MLPs, under other names.
    Siblings(("w1", "w2"), unless="w3"),
    Siblings(("fc1", "fc3")),
    Siblings(("c_fc_0", "c_fc_1")),
    Siblings((GATE, "dense_h_to_4h")),
    Siblings(("input_mix_weight_down", "block_inject_weight")),
)
