"""Which stored weights make up each matrix of a packed layer."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowgemm.checkpoint import experts
from narrowgemm.checkpoint.experts import Member, Stack
from narrowgemm.checkpoint.faults import UNKNOWN_LAYOUT, CheckpointError, brief, raise_any
from narrowgemm.checkpoint.packed import PackedWeight
from narrowgemm.checkpoint.reader import Entry
from narrowgemm.conventions import GATE_UP
from narrowgemm.formats.format import block_sides
from narrowgemm.integrations.transformers.skeleton import Place
from narrowgemm.nn.walking import Layer
from narrowgemm.operands.scaled_tensor import ScaledTensor


@dataclass(frozen=True, eq=False)
class Source:
    """The stored weights that make up one matrix of a layer, or one stack of its experts.

    Attributes:
        parts: each expert's projections, or else just the one weight that is stored whole.
        rows: where the parts are not simply projections, which of their rows each matrix has.
    """

    parts: list[list[PackedWeight]]
    stack: Stack | None = None
    rows: Sequence[Tensor] | None = None

    @property
    def weights(self) -> list[PackedWeight]:
        return [weight for projections in self.parts for weight in projections]

    @property
    def is_whole(self) -> bool:
        return self.rows is None and (self.stack is None or len(self.parts[0][0].shape) > 2)

    @property
    def identity(self) -> Hashable:
        """Equal for the sources of tied layers, but not for different rows of one weight."""
        return self.parts[0][0] if self.rows is None else self

    def read(self, device: torch.device) -> ScaledTensor:
        if self.is_whole:
            return self.parts[0][0].read().to(device)
        by_rows = self._cuts_tiles()

        def read_matrix(index: int) -> ScaledTensor:
            parts = [each.read() for each in self.parts[index]]
            if self.rows is not None:
                return experts.picked(parts, self.rows[index], by_rows)
            assert self.stack is not None
            return experts.join(parts, self.stack, by_rows)

        if self.stack is None:
            return read_matrix(0).to(device)
        return experts.stacked(len(self.parts), read_matrix, device)

    def check_activations(self) -> None:
        """Raises unless the parts agree on their input's format, and have its declared scales."""
        first = self.parts[0][0]
        for weight in self.weights:
            if weight.scheme.activations != first.scheme.activations:
                raise CheckpointError(f"{weight} and {first} differ in their activations' format")
            is_declared = weight.scheme.input_scale or first.scheme.input_scale
            if weight.scheme.activations and is_declared and not weight.input_scale:
                raise CheckpointError(
                    f"{weight} lacks the {is_declared[1:]} that its config declares"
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
        largest = torch.tensor(scales).amax(1)
        return largest[0] if self.stack is None else largest

    def _cuts_tiles(self) -> bool:
        """Whether the matrices can be put together only once each row has its own scales."""
        formats = {weight.scheme.format for weight in self.weights}
        if self.rows is None:
            assert self.stack is not None
            return experts.cuts_tiles(self.stack, formats, self.parts[0][0].shape[0])
        height = max(max(block_sides(format)[0] for format in formats), 1)
        if len(formats) > 1 or any(weight.shape[0] % height for weight in self.weights):
            return True
        tiles = [rows // height for rows in self.rows]
        return any(
            not torch.equal(each, each[::height].repeat_interleave(height)) for each in tiles
        )


def sources_of(
    module: str,
    layer: Layer,
    found: Mapping[Place, PackedWeight],
    rearranged: Mapping[Place, Source],
) -> list[Source]:
    """Checks that the weights found for a layer fill its matrices exactly."""
    sources, unused = [], dict(found)
    places = [Place(module, index) for index in range(len(layer.matrices))]
    example = [
        *found.values(),
        *(rearranged[each].weights[0] for each in places if each in rearranged),
    ][0]
    for place, matrix in zip(places, layer.matrices, strict=True):
        shape = tuple(matrix.k_last()[0].shape)
        stack = layer.experts and experts.stacks_for(layer.experts.activation)[place.matrix]
        if place in rearranged:
            sources.append(rearranged[place])
        elif whole := unused.pop(place, None):
            check_shape(whole, shape)
            _check_order_is_known(whole, layer)
            sources.append(Source([[whole]], stack))
        elif stack is None:
            raise CheckpointError(f"{example} does not fit the model's {brief(module)}")
        else:
            sources.append(_one_by_one(place, stack, shape, unused, example))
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


def _one_by_one(
    place: Place,
    stack: Stack,
    shape: tuple[int, ...],
    unused: dict[Place, PackedWeight],
    example: PackedWeight,
) -> Source:
    """Takes each expert's projections out of `unused`."""
    count, rows, columns = shape
    is_fused = place._replace(member=Member(place.module, 0, GATE_UP)) in unused
    projections = (GATE_UP,) if is_fused else stack.projections
    parts: list[list[PackedWeight]] = [[] for _ in range(count)]
    for expert in range(count):
        for projection in projections:
            member = Member(place.module, expert, projection)
            if (weight := unused.pop(place._replace(member=member), None)) is None:
                raise CheckpointError(
                    f"{example} is packed, but {brief(member.name)} is missing or is not; "
                    "a layer's experts run together"
                )
            check_shape(weight, (rows // len(projections), columns))
            parts[expert].append(weight)
    return Source(parts, stack, [torch.arange(rows, device="cpu")] * count if is_fused else None)


def _check_order_is_known(whole: PackedWeight, layer: Layer) -> None:
    """Refuses a stack that would have the same shape if it were arranged in another way."""
    if layer.experts is None:
        return
    first = experts.stacks_for(layer.experts.activation)[0]
    is_square = len(first.projections) == 1 and whole.shape[-1] == whole.shape[-2]
    if is_square and layer.experts.down.transposed:
        raise CheckpointError(f"nothing says whether {whole} has K last. {UNKNOWN_LAYOUT}")
    # Of those who store a stack as a module, llm-compressor puts gate first, and Quark interleaves.
    if first.interleaved and whole.scheme.weight == ".weight":
        raise CheckpointError(f"nothing says in what order {whole} has its rows. {UNKNOWN_LAYOUT}")


def _check_one_format(weights: Sequence[PackedWeight]) -> None:
    first = weights[0].scheme.format
    for weight in weights:
        if experts.row_format(weight.scheme.format) != experts.row_format(first):
            raise CheckpointError(
                f"{weight} is in {weight.scheme.format}, and {weights[0]} in {first}; "
                "a layer's experts run together, in one format"
            )
