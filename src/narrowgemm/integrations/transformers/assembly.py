"""Makes packed modules from a checkpoint's weights."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from transformers import PreTrainedModel

from narrowgemm.checkpoint.faults import brief, raise_any
from narrowgemm.integrations.transformers.devices import Destination
from narrowgemm.integrations.transformers.skeleton import Skeleton
from narrowgemm.integrations.transformers.sources import Source
from narrowgemm.nn.expert_kinds import packed_experts
from narrowgemm.nn.packer import packed_layer, tie_where_shared
from narrowgemm.nn.walking import replace
from narrowgemm.nn.weighted import Weighted
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.ops.quantization import quantize


def install_packed_layers(
    model: PreTrainedModel,
    skeleton: Skeleton,
    layers: Mapping[str, Sequence[Source]],
    destinations: Mapping[str, Destination],
    activations: bool,
) -> None:
    """Replaces each of these modules, whose weights are placeholders, by a packed one."""
    placeholders, replacements = {}, []
    tied: dict[Hashable, ScaledTensor] = {}  # so that tied layers read their weight once
    sharers: dict[Hashable, list[Weighted]] = defaultdict(list)
    uses = Counter(source.identity for sources in layers.values() for source in sources)
    for name, sources in layers.items():
        module, layer, built = model.get_submodule(name), skeleton.layers[name], []
        device = destinations[name].device
        has_inputs = activations and not layer.is_table  # which may be tied to a head that has
        for matrix, source in zip(layer.matrices, sources, strict=True):
            placeholders[f"{name}.{matrix.name}"] = placeholder = getattr(module, matrix.name)
            key, scheme = source.identity, source.weights[0].scheme
            if key not in tied:
                tied[key] = (
                    quantize(matrix.k_last()[0], scheme.format)  # which is on meta too
                    if device.type == "meta"
                    else source.read(device)
                )
            packed = packed_layer(
                module,
                tied[key] if uses[key] > 1 else tied.pop(key),
                None,
                activations=scheme.activations if has_inputs else None,
                input_scale=source.read_input_scale() if has_inputs else None,
                dtype=placeholder.dtype,
            )
            # The very Parameter, which may be tied to another. It moves with the model.
            bias = getattr(module, f"{matrix.name}_bias" if layer.experts else "bias", None)
            packed.register_parameter("bias", bias)
            built.append(packed)
            sharers[key].append(packed)
        if layer.experts is None:
            replacements.append((module, built[0]))
        else:
            replacements.append((module, packed_experts(layer.experts, module, *built)))  # type: ignore[arg-type]
        destinations[name].receive(replacements[-1][1])
    for group in sharers.values():
        tie_where_shared(group)
    replace(model, replacements)
    for destination in set(destinations.values()):
        destination.resume()
    names = {id(placeholder): name for name, placeholder in placeholders.items()}
    raise_any(
        [
            f"the model's {brief(name)} shares its values with {brief(names[id(tensor)])}, "
            "which is packed, and it has no stored tensor of its own"
            for name, tensor in model.state_dict(keep_vars=True).items()
            if id(tensor) in names
        ]
    )
