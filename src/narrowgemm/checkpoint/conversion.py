"""Quantises a float checkpoint into another, holding one matrix at a time."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.checkpoint import experts
from narrowgemm.checkpoint.contents import Contents, PackedLayer
from narrowgemm.checkpoint.experts import Member, Stack
from narrowgemm.checkpoint.faults import CheckpointError, brief
from narrowgemm.checkpoint.model_view import ModelView
from narrowgemm.checkpoint.planning import Role
from narrowgemm.checkpoint.reader import Reader, layer_order
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.checkpoint.writer import Writer
from narrowgemm.nn.options import Options, Packing
from narrowgemm.nn.rounding import Rounded, Rounding, Site, to_nearest
from narrowgemm.nn.siblings import amax_of, shared_global_scale
from narrowgemm.passes.relative_error import RelativeError


class _Matrix(NamedTuple):
    """What is quantised at once: a layer's weight, or one expert's gate and up together.

    In a model, gate and up are one matrix. Joining them here gives `quantize_model`'s bytes.
    """

    parts: tuple[Stored, ...]
    transposed: bool
    stack: Stack | None
    site: Site
    packing: Packing

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.parts[0].shape[:: -1 if self.transposed else 1]
        return rows * len(self.parts), columns


class _Output(NamedTuple):
    matrix: _Matrix
    projection: str = ""  # of `matrix.stack`, if it has one


class Conversion:
    """`names` are those of the tensors to write, in order.

    `errors` gathers the norm-wise error of each source tensor, or of the worst expert in a stack.
    `rounding` may be set before the first `write`.
    """

    def __init__(
        self,
        reader: Reader,
        tensors: Mapping[str, Stored],
        roles: Mapping[str, Role],
        view: ModelView,
        options: Options,
        device: torch.device,
    ) -> None:
        self._device, self.errors = device, dict[str, float]()
        self.rounding: Rounding = to_nearest
        saved = view.saved_names(tensors, roles)
        roles = {n: role for n, role in roles.items() if n in saved and role.packing}
        self._copies = {saved[name]: tensors[name] for name in saved if name not in roles}
        outputs = _outputs(tensors, roles, view)
        self._outputs = {saved.get(name, name): output for name, output in outputs}
        self.names = sorted([*self._copies, *self._outputs], key=layer_order)
        self.contents = Contents(reader.config.entries)
        for name, tensor in self._copies.items():
            self.contents.add_float(name, len(tensor.shape))
        for name, (matrix, _) in self._outputs.items():
            layer, (rows, columns) = name.removesuffix(".weight"), matrix.shape
            rows //= len(matrix.stack.projections) if matrix.stack else 1
            self.contents.packed[layer] = PackedLayer(
                layer, matrix.packing.format, (rows, columns), matrix.packing.activations
            )
        self._siblings: dict[_Matrix, tuple[_Matrix, ...]] = {}
        for group in (
            view.sibling_groups(self._with_global_scales()) if options.share_scales else ()
        ):
            matrices = tuple(self._outputs[f"{layer}.weight"].matrix for layer in group)
            self._siblings |= {matrix: matrices for matrix in matrices if matrix.stack is None}
        # Mixtral's w2 is written between w1 and w3, so two matrices are kept.
        self._quantized = functools.lru_cache(maxsize=2)(self._quantize)
        self._shared_scale: Callable[..., float] = functools.cache(self._find_shared_scale)

    def write(self, name: str, writer: Writer) -> None:
        if name in self._copies:
            writer.add(name, self._copies[name].read())
            return
        matrix, projection = self._outputs[name]
        weight, input_scale = self._quantized(matrix)[projection]
        writer.add(name, weight, matrix.packing.activations, input_scale)

    def _with_global_scales(self) -> Contents:
        packed = self.contents.packed.items()
        scaled = {name: layer for name, layer in packed if layer.format.scale == "e4m3"}
        return dataclasses.replace(self.contents, packed=scaled)

    def _quantize(self, matrix: _Matrix) -> Mapping[str, Rounded]:
        siblings = self._siblings.get(matrix)
        global_scale = self._shared_scale(siblings) if siblings else None
        parts = [self._finite(part) for part in matrix.parts]
        if len(parts) > 1:
            interleaved = matrix.stack is not None and matrix.stack.interleaved
            parts = [torch.stack(parts, 1).flatten(0, 1) if interleaved else torch.cat(parts)]
        values = parts[0].T.contiguous() if matrix.transposed else parts[0]
        packed, input_scale = self.rounding(matrix.site, values, matrix.packing, global_scale)
        error = RelativeError()
        error.add_quantized(packed, values)
        for part in matrix.parts:
            self.errors[part.name] = max(error.value, self.errors.get(part.name, 0.0))
        weights = {"": packed} if matrix.stack is None else experts.split(packed, matrix.stack)
        return {name: Rounded(weight, input_scale) for name, weight in weights.items()}

    def _find_shared_scale(self, siblings: tuple[_Matrix, ...]) -> float:
        amaxes, packing = (
            [amax_of(self._finite(each.parts[0])) for each in siblings],
            siblings[0].packing,
        )
        return shared_global_scale(amaxes, packing.format, packing.scale_rule)

    def _finite(self, tensor: Stored) -> Tensor:
        values = tensor.read().to(self._device)
        if not amax_of(values).isfinite():
            raise CheckpointError(f"{tensor} holds NaN or Inf; leave it unquantised with --skip")
        return values


def _outputs(
    tensors: Mapping[str, Stored], roles: Mapping[str, Role], view: ModelView
) -> Iterator[tuple[str, _Output]]:
    members = {role.member: tensors[name] for name, role in roles.items() if role.member}
    for name, role in roles.items():
        tensor, stack, packing = tensors[name], role.stack, role.packing
        assert packing is not None
        site = Site(role.module, role.matrix)
        if halves := view.stored_halves(role.module):
            matrix = _Matrix((tensor,), False, experts.GATE_AND_UP, site, packing)
            yield from ((half, _Output(matrix, projection)) for projection, half in halves.items())
        elif stack is None:
            yield name, _Output(_Matrix((tensor,), role.transposed, None, site, packing))
        elif role.member is not None:
            wanted = [role.member._replace(projection=each) for each in stack.projections]
            for member in wanted:
                if member not in members or members[member].shape != tensor.shape:
                    raise CheckpointError(f"{tensor} has no {brief(member.name)} of its shape")
            parts = tuple(members[member] for member in wanted)
            matrix = _Matrix(parts, False, stack, site._replace(expert=role.member.expert), packing)
            yield name, _Output(matrix, role.member.projection)
        else:
            for expert in range(tensor.shape[0]):
                parts, site = (tensor.member(expert),), site._replace(expert=expert)
                matrix = _Matrix(parts, role.transposed, stack, site, packing)
                for projection in stack.projections:
                    member = Member(role.module, expert, projection)
                    yield view.stored_name(member), _Output(matrix, projection)
