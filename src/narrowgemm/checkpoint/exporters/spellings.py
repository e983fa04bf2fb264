"""The names that models' own releases and ModelOpt give to scales. Every one of them multiplies.

The two share these rows, since ModelOpt keeps a source's tensors for the layers that it leaves.
"""

from narrowgemm.checkpoint.schemes import Spelling, for_stacks

MULTIPLIERS: list[Spelling] = [
    {"scale": ".weight_scale"},  # ModelOpt, AutoFP8
    {"scale": ".weight_scale_inv"},  # DeepSeek-V3, Qwen, MiniMax
    {"scale": ".weight_scale_inv", "input_scale": ".activation_scale"},  # Ministral 3
    {"scale": ".qscale_weight", "input_scale": ".qscale_act"},  # Mistral Large
    {"scale": ".scale"},  # DeepSeek-V4
    *for_stacks(
        # ModelOpt's Llama 4 and gpt-oss
        {
            "scale": ".{}_weight_scale",
            "global_scale": ".{}_weight_scale_2",
            "input_scale": ".{}_input_scale",
        },
        # Qwen3-VL, Mistral Small 4, and what transformers saves
        {"scale": ".{}_scale_inv", "input_scale": ".{}_activation_scale"},
        # Inkling
        {
            "scale": ".{}.scale",
            "global_scale": ".{}.scale2",
            "input_scale": ".{}.input_amax",
            "input_amax": True,
            "unused": ".{}.original_shape",
        },
        # Inkling 2
        {"scale": ".{}_scale"},
    ),
]
