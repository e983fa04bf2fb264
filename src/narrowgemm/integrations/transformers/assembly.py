"""Makes packed modules from a checkpoint's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm.checkpoint import experts
from narrowgemm.checkpoint.experts import Member, Stack
from narrowgemm.checkpoint.faults import CheckpointError, brief, raise_any
from narrowgemm.checkpoint.packed import PackedWeight
from narrowgemm.checkpoint.reader import Entry
from narrowgemm.integrations.transformers.skeleton import Place
from narrowgemm.nn.experts import Experts
from narrowgemm.nn.linear import GroupedLinear, Linear
from narrowgemm.nn.walking import Layer
from narrowgemm.operands.scaled_tensor import ScaledTensor


@dataclass(frozen=True)
class Source:
    """One matrix of a layer: a whole weight, or with `stack`, each expert's projections."""

    parts: list[list[PackedWeight]]
    stack: Stack | None = None

    @property
    def weights(self) -> list[PackedWeight]:
        return [weight for projections in self.parts for weight in projections]

    def read(self, device: torch.device) -> ScaledTensor:
        first, stack = self.parts[0][0], self.stack
        if stack is None:
            return first.read().to(device)
        formats = {weight.scheme.format for weight in self.weights}
        by_rows = experts.cuts_tiles(stack, formats, first.shape[0])

        def read_expert(expert: int) -> ScaledTensor:
            return experts.join([each.read() for each in self.parts[expert]], stack, by_rows)

        return experts.stacked(len(self.parts), read_expert, device)

    def check_activations(self) -> None:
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
        """Gate and up see one input. Where their scales differ, the larger clips neither."""
        first = self.parts[0][0]
        if first.scheme.activations is None:
            return None
        if self.stack is None or first.input_scale is None:
            return first.read_input_scale()
        scales = [[each.read_input_scale() for each in projections] for projections in self.parts]
        return torch.tensor(scales).amax(1)


def sources_of(module: str, layer: Layer, found: Mapping[Place, PackedWeight]) -> list[Source]:
    """Checks that the weights found for a layer fill its matrices exactly."""
    sources, unused = [], dict(found)
    example = next(iter(found.values()))
    for index, matrix in enumerate(layer.matrices):
        shape = tuple(matrix.k_last()[0].shape)
        if whole := unused.pop(Place(module, index), None):
            check_shape(whole, shape)
            sources.append(Source([[whole]]))
            continue
        assert layer.experts is not None
        stack = experts.stacks_for(layer.experts.activation)[index]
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


def packed_module(
    module: Module,
    layer: Layer,
    sources: Sequence[Source],
    device: torch.device,
    activations: bool,
) -> Module:
    """What replaces `module`, which has been loaded but for its weights."""
    kind = Linear if layer.experts is None else GroupedLinear
    built = []
    for matrix, source in zip(layer.matrices, sources, strict=True):
        bias = getattr(module, "bias" if layer.experts is None else f"{matrix.name}_bias", None)
        built.append(
            kind.from_weight(
                source.read(device),
                None if bias is None else bias.to(device),
                activations=source.weights[0].scheme.activations if activations else None,
                input_scale=source.read_input_scale() if activations else None,
                dtype=getattr(module, matrix.name).dtype,
            )
        )
    if layer.experts is None:
        return built[0]
    return Experts(built[0], built[1], layer.experts.activation)  # type: ignore[arg-type]


def _check_one_format(weights: Sequence[PackedWeight]) -> None:
    first = weights[0].scheme.format
    for weight in weights:
        if experts.row_format(weight.scheme.format) != experts.row_format(first):
            raise CheckpointError(
                f"{weight} is in {weight.scheme.format}, and {weights[0]} in {first}; "
                "a layer's experts run together, in one format"
            )
