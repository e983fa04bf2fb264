"""Makes packed modules from a checkpoint's weights."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from narrowgemm.checkpoint import experts
from narrowgemm.checkpoint.experts import Member, Stack
from narrowgemm.checkpoint.faults import CheckpointError, brief, raise_any
from narrowgemm.checkpoint.packed import PackedWeight
from narrowgemm.checkpoint.reader import Entry
from narrowgemm.integrations.transformers.devices import Destination
from narrowgemm.integrations.transformers.skeleton import Place, Skeleton
from narrowgemm.nn.experts import Experts
from narrowgemm.nn.packer import packed_layer, tie_where_shared
from narrowgemm.nn.walking import Layer, replace
from narrowgemm.nn.weighted import Weighted
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.ops.quantization import quantize


@dataclass(frozen=True)
class Source:
    """The stored weights that make up one matrix of a layer, or one stack of its experts.

    `parts` has each expert's projections, or else just the one weight that is stored whole.
    """

    parts: list[list[PackedWeight]]
    stack: Stack | None = None

    @property
    def weights(self) -> list[PackedWeight]:
        return [weight for projections in self.parts for weight in projections]

    @property
    def is_whole(self) -> bool:
        return self.stack is None or len(self.parts[0][0].shape) > 2

    def read(self, device: torch.device) -> ScaledTensor:
        first, stack = self.parts[0][0], self.stack
        if stack is None or self.is_whole:
            return first.read().to(device)
        formats = {weight.scheme.format for weight in self.weights}
        by_rows = experts.cuts_tiles(stack, formats, first.shape[0])

        def read_expert(expert: int) -> ScaledTensor:
            return experts.join([each.read() for each in self.parts[expert]], stack, by_rows)

        return experts.stacked(len(self.parts), read_expert, device)

    def check_activations(self) -> None:
        """Raises unless the parts agree on their input's format, and have its declared scales."""
        first = self.parts[0][0]
        for weight in self.weights:
            if weight.scheme.activations != first.scheme.activations:
                raise CheckpointError(f"{weight} and {first} differ in their activations' format")
            if weight.scheme.activations and weight.scheme.input_scale and not weight.input_scale:
                raise CheckpointError(
                    f"{weight} lacks the {weight.scheme.input_scale[1:]} that its config declares"
                )
        raise_any([fault for weight in self.weights for fault in weight.input_scale_faults()])

    def read_input_scale(self) -> Tensor | None:
        """Gate and up share one input. If their scales differ, the larger one clips neither."""
        first = self.parts[0][0]
        if first.scheme.activations is None:
            return None
        if self.is_whole or first.input_scale is None:
            return first.read_input_scale()
        scales = [[each.read_input_scale() for each in projections] for projections in self.parts]
        return torch.tensor(scales).amax(1)


def sources_of(module: str, layer: Layer, found: Mapping[Place, PackedWeight]) -> list[Source]:
    """Checks that the weights found for a layer fill its matrices exactly."""
    sources, unused = [], dict(found)
    example = next(iter(found.values()))
    for index, matrix in enumerate(layer.matrices):
        shape = tuple(matrix.k_last()[0].shape)
        stack = layer.experts and experts.stacks_for(layer.experts.activation)[index]
        if whole := unused.pop(Place(module, index), None):
            check_shape(whole, shape)
            sources.append(Source([[whole]], stack))
            continue
        if stack is None:
            raise CheckpointError(f"{example} does not fit the model's {brief(module)}")
        parts: list[list[PackedWeight]] = []
        for expert in range(shape[0]):
            parts.append([])
            for projection in stack.projections:
                member = Member(module, expert, projection)
                if (weight := unused.pop(Place(module, index, member), None)) is None:
                    raise CheckpointError(
                        f"{example} is packed, but {brief(member.name)} is missing or is not; "
                        "a layer's experts run together"
                    )
                check_shape(weight, (shape[1] // len(stack.projections), shape[2]))
                parts[-1].append(weight)
        sources.append(Source(parts, stack))
        _check_one_format(sources[-1].weights)
    raise_any(
        [f"nothing consumed {each}: the model has no such expert" for each in unused.values()]
    )
    return sources


def check_shape(entry: Entry, expected: Sequence[int]) -> None:
    if entry.shape != tuple(expected):
        raise CheckpointError(
            f"{entry} has shape {entry.shape}; the config's model needs {tuple(expected)}"
        )


def install_packed_layers(
    model: PreTrainedModel,
    skeleton: Skeleton,
    layers: Mapping[str, Sequence[Source]],
    destinations: Mapping[str, Destination],
    activations: bool,
) -> None:
    """Replaces each of these modules, whose weights are placeholders, by a packed one."""
    placeholders, replacements = {}, []
    tied: dict[PackedWeight, ScaledTensor] = {}  # so that tied layers read their weight once
    sharers: dict[PackedWeight, list[Weighted]] = defaultdict(list)
    uses = Counter(source.weights[0] for sources in layers.values() for source in sources)
    for name, sources in layers.items():
        module, layer, built = model.get_submodule(name), skeleton.layers[name], []
        device = destinations[name].device
        has_inputs = activations and not layer.is_table  # which may be tied to a head that has
        for matrix, source in zip(layer.matrices, sources, strict=True):
            placeholders[f"{name}.{matrix.name}"] = placeholder = getattr(module, matrix.name)
            if (first := source.weights[0]) not in tied:
                tied[first] = (
                    quantize(matrix.k_last()[0], first.scheme.format)  # which is on meta too
                    if device.type == "meta"
                    else source.read(device)
                )
            packed = packed_layer(
                module,
                tied[first] if uses[first] > 1 else tied.pop(first),
                None,
                activations=first.scheme.activations if has_inputs else None,
                input_scale=source.read_input_scale() if has_inputs else None,
                dtype=placeholder.dtype,
            )
            # The very Parameter, which may be tied to another. It moves with the model.
            bias = getattr(module, f"{matrix.name}_bias" if layer.experts else "bias", None)
            packed.register_parameter("bias", bias)
            built.append(packed)
            sharers[first].append(packed)
        if layer.experts is None:
            replacements.append((module, built[0]))
        else:
            replacements.append((module, Experts(built[0], built[1], layer.experts.activation)))  # type: ignore[arg-type]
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


def _check_one_format(weights: Sequence[PackedWeight]) -> None:
    first = weights[0].scheme.format
    for weight in weights:
        if experts.row_format(weight.scheme.format) != experts.row_format(first):
            raise CheckpointError(
                f"{weight} is in {weight.scheme.format}, and {weights[0]} in {first}; "
                "a layer's experts run together, in one format"
            )
