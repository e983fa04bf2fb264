"""What a `Linear` or a `GroupedLinear` becomes when its weight is spread over ranks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from narrowgemm.formats.format import element_of
from narrowgemm.nn.linear import GroupedLinear, Linear
from narrowgemm.nn.stored import GLOBAL_SCALE, from_stored
from narrowgemm.nn.weighted import Weighted, packed_holder
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor
from narrowgemm.parallel.cuts import K_AXIS, N_AXIS, Cut, extents, local, padded


class Sharding(NamedTuple):
    mesh: DeviceMesh
    cut: Cut
    input_layout: Placement
    output_layout: Placement
    use_local_output: bool


class Sharded(Weighted):
    """Multiplies local tensors, and leaves the collectives and their gradients to DTensor."""

    sharding: Sharding
    _multiply: Any

    @property
    def packed(self) -> ScaledTensor:
        raise ValueError("this module's weight is spread over ranks; read it before it is sharded")

    def forward(self, input: Tensor, *routing: Any, **named_routing: Any) -> Tensor:
        mesh, cut, _, layout, use_local_output = self.sharding
        x = self._whole_input(input) if cut.axis == N_AXIS else self._part_of_input(input)
        y = self._multiply(*self._local_tensors(), x, *routing, **named_routing)
        if cut.axis == K_AXIS and self.batch_invariant and not layout.is_partial():
            spread = DTensor.from_local(_summed_in_order(y, mesh), mesh, [Replicate()])
        elif cut.axis == K_AXIS:
            spread = DTensor.from_local(y, mesh, [Partial()])
        elif use_local_output and _is_by_feature(layout, y):
            return y
        else:
            spread = DTensor.from_local(padded(y, -1, cut.padded_length), mesh, [Shard(y.ndim - 1)])
            if not cut.is_even:
                whole = spread.full_tensor()[..., : cut.size].contiguous()
                spread = DTensor.from_local(whole, mesh, [Replicate()])
        spread = spread.redistribute(placements=[layout])
        return spread.to_local() if use_local_output else spread

    def extra_repr(self) -> str:
        cut = self.sharding.cut
        side = "outputs" if cut.axis == N_AXIS else "inputs"
        return f"{super().extra_repr()}, local_{side}={cut.start}:{cut.start + cut.length}"

    def _as_dtensor(self, x: Tensor) -> DTensor:
        if isinstance(x, DTensor):
            return x
        return DTensor.from_local(x, self.sharding.mesh, [self.sharding.input_layout])

    def _whole_input(self, x: Tensor) -> Tensor:
        """Gathers the input. In the backward pass, the ranks' gradients for it are added up."""
        whole = self._as_dtensor(x).redistribute(placements=[Replicate()])
        return whole.to_local(grad_placements=[Partial()])

    def _part_of_input(self, x: Tensor) -> Tensor:
        cut = self.sharding.cut
        if not isinstance(x, DTensor) and _is_by_feature(self.sharding.input_layout, x):
            if x.shape[-1] != cut.length:
                raise ValueError(
                    f"the input has {x.shape[-1]} features; expected this rank's {cut.length} of "
                    f"{cut.size}. Give this layer's style and the one before it the same block"
                )
            return x
        spread = self._as_dtensor(x)
        if spread.shape[-1] != cut.size:
            raise ValueError(f"the input has {spread.shape[-1]} features; expected {cut.size}")
        if cut.is_even:
            return spread.redistribute(placements=[Shard(x.ndim - 1)]).to_local()
        return self._whole_input(spread).narrow(-1, cut.start, cut.length)

    def _local_tensors(self) -> tuple[Operand, Tensor | None]:
        """This rank's weight and bias, without padding."""
        cut = self.sharding.cut
        used = extents(self, cut.axis, cut.length)

        def part(name: str) -> Any:
            tensor = local(self._buffers[name] if name == GLOBAL_SCALE else self._parameters[name])
            if tensor is None or name not in used or cut.length == cut.padded_length:
                return tensor
            return tensor.narrow(used[name][0], 0, used[name][1])

        bias = part("bias")
        if bias is not None and cut.axis == K_AXIS and self.sharding.mesh.get_local_rank():
            # The ranks' results are summed, so only the first adds the bias. The others add zeros
            # that depend on it, and so compute the same gradient for their own copies.
            bias = bias - bias.detach() if bias.requires_grad and torch.is_grad_enabled() else None
        if self.format is None:
            return part("weight"), bias
        length = cut.length if cut.axis == K_AXIS else self.in_features
        keys = packed_holder(self).keys
        parts = part(keys.data), part(keys.scale), part(GLOBAL_SCALE)
        return from_stored(*parts, self.format, -length % element_of(self.format).pack_codes), bias


class ShardedLinear(Sharded, Linear):
    pass


class ShardedGroupedLinear(Sharded, GroupedLinear):
    pass


def _summed_in_order(y: Tensor, mesh: DeviceMesh) -> Tensor:
    """The sum over ranks, in fp32. An all-reduce would order it by a value's place in `y`."""
    first, *others = DTensor.from_local(y[None], mesh, [Shard(0)]).full_tensor().unbind()
    return sum(others, first.float()).to(y.dtype)


def _is_by_feature(layout: Placement, x: Tensor) -> bool:
    """Whether the layout divides the last axis."""
    return isinstance(layout, Shard) and layout.dim in (-1, x.ndim - 1)
