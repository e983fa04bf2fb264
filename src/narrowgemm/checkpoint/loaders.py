"""Makes sure that each loader either reads a checkpoint rightly or fails on it.

Each loader validates a part of the config that the others skip. So an entry that is invalid there
stops one loader alone, and the tensors stay in the one layout that all of them know.
"""

from collections.abc import Collection, Mapping
from typing import Any

from narrowgemm.checkpoint.contents import OPENS, Contents, Loader, Outcome, Verdict
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.model_view import ModelView
from narrowgemm.checkpoint.servers import Hazards, sglang_verdict, vllm_verdict
from narrowgemm.errors import require_one_of

Verdicts = dict[Loader, Verdict]


def as_loader(name: str | None, argument: str = "loader") -> Loader | None:
    if name is None:
        return None
    name = name.lower() if isinstance(name, str) else name
    require_one_of(argument, name, list(map(str, Loader)))
    return Loader(name)


def judge(
    contents: Contents, view: ModelView, wanted: Loader | None, own_scales: Collection[str] | None
) -> Verdicts:
    """What each loader would make of the checkpoint.

    Args:
        wanted: a loader that must open it.
        own_scales: the layers that the user chose to leave unshared, or None for all.

    Raises:
        CheckpointError: it should not be written.
    """
    unshared = [
        group
        for group in view.sibling_groups(contents)
        if len({contents.packed[name].global_scale for name in group} - {None}) > 1
    ]
    for group in unshared:
        if own_scales is not None and not any(name in own_scales for name in group):
            raise CheckpointError(
                f"{', '.join(group)} have different global scales, and vLLM and SGLang fuse them "
                "under one. Quantise the float model again, which shares the scales, or pass "
                "share_scales=False to save a folder that those servers refuse"
            )
    is_for_servers = wanted not in (Loader.narrowgemm, Loader.transformers)
    lacking = [name for name, layer in contents.packed.items() if layer.lacks_calibration]
    if is_for_servers and lacking:
        advice = "there is none. Pass --calibrate, or quantize_model's calibration"
        if any(layer.input_scale is not None for layer in contents.packed.values()):
            advice = (
                f"{lacking[0]} has none. Calibration finds none for a layer that its data never "
                "reaches, such as a vision tower's on text: leave such layers in float"
            )
        raise CheckpointError(
            "nvfp4 activations need calibration: vLLM and SGLang take a global scale for each "
            f"layer's input from the checkpoint, and {advice}. Or save the weights alone, without "
            "--activations or with activations=False. Or name a loader that finds those scales as "
            "it runs, with --for narrowgemm or loader='narrowgemm'"
        )
    hazards = Hazards(unshared, view.split_layers(contents), view.packed_tables(contents))
    verdicts = {
        Loader.narrowgemm: OPENS,
        Loader.transformers: view.transformers_verdict(contents),
        Loader.vllm: vllm_verdict(contents, hazards),
        Loader.sglang: sglang_verdict(contents, hazards),
    }
    if wanted is not None:
        if verdicts[wanted].outcome not in (Outcome.opens, Outcome.unchecked):
            raise CheckpointError(f"{wanted.label} would not open it: {verdicts[wanted].reason}")
        verdicts[wanted] = OPENS
    return verdicts


def shut_out(description: dict[str, Any], verdicts: Mapping[Loader, Verdict]) -> None:
    """Edits a `quantization_config` so that the loaders that would misread it raise."""
    reasons = {
        loader: verdict.reason
        for loader, verdict in verdicts.items()
        if verdict.outcome in (Outcome.misreads, Outcome.unchecked)
    }
    groups = description["config_groups"]
    if Loader.transformers in reasons:
        # transformers forbids unknown keys in a group, and prints this one. The servers skip it.
        group = next(iter(groups.values()))
        group["not_for_transformers_use_narrowgemm_from_pretrained"] = True
    if Loader.sglang in reasons:
        # Both servers need weights in every group, but vLLM first drops a group for attention.
        target = "NotForServers" if Loader.vllm in reasons else "NotForSGLangAttention"
        groups["no_such_layers"] = {"targets": [target]}
    elif Loader.vllm in reasons:
        # Only vLLM has dropped sparsity, and raises on any target of it.
        description["sparsity_config"] = {"format": "dense", "targets": ["NotForVllm"]}
    if reasons:
        description["refused_by"] = {str(loader): reason for loader, reason in reasons.items()}
