"""`ColwiseParallel` and `RowwiseParallel`, for torch's `parallelize_module`."""

from typing import Any, ClassVar

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import parallel as torch_styles
from torch.nn import Module

from narrowgemm.errors import wrong_type
from narrowgemm.nn.linear import GroupedLinear, Linear
from narrowgemm.parallel.cuts import K_AXIS, N_AXIS, cut_of, distribute, extents
from narrowgemm.parallel.sharded import Sharded, ShardedGroupedLinear, ShardedLinear, Sharding

_SHARDED: dict[type, type[Sharded]] = {Linear: ShardedLinear, GroupedLinear: ShardedGroupedLinear}


class _OnBlocks(torch_styles.ParallelStyle):
    """A style that divides one axis of a weight without splitting a block."""

    _AXIS: ClassVar[int]
    input_layouts: tuple[Any, ...]
    output_layouts: tuple[Any, ...]
    use_local_output: bool

    def __init__(self, *, block: int = 1, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(block, int):
            raise wrong_type("block", block, "an int")
        if block < 1:
            raise ValueError(f"block is {block}; expected a positive number")
        self.block = block

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        if not isinstance(module, Linear | GroupedLinear):
            if self.block != 1:
                raise wrong_type("a module cut by block", module, "one of narrowgemm.nn's Linears")
            return super()._apply(module, device_mesh)  # type: ignore[safe-super]
        if type(module) not in _SHARDED:
            raise wrong_type("module", module, "a Linear or GroupedLinear that is not yet sharded")
        if "bias" not in module._parameters or (
            module.recipe and "weight" not in module._parameters
        ):
            raise ValueError(
                "the module's weight or bias is computed, by pruning or a norm, and cannot be cut; "
                "make it a Parameter first, as torch.nn.utils.prune.remove does"
            )
        cut = cut_of(module, self._AXIS, self.block, device_mesh)
        distribute(
            module, extents(module, cut.axis, cut.padded_length), device_mesh, self.src_data_rank
        )
        if module.recipe:
            module.product.process_group = device_mesh.get_group().group_name
        layouts = self.input_layouts[0], self.output_layouts[0]
        vars(module)["sharding"] = Sharding(device_mesh, cut, *layouts, self.use_local_output)
        module.__class__ = _SHARDED[type(module)]  # type: ignore[assignment]
        return module


class ColwiseParallel(_OnBlocks, torch_styles.ColwiseParallel):
    """Divides a layer's outputs among the ranks, on block boundaries.

    It takes the keywords of torch's style, and hands it any module that is not narrowgemm's.

    Args:
        block: shards are also multiples of this: a head's width, or the next layer's block.

    Example:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> from torch.distributed.tensor.parallel import parallelize_module
        >>> mesh = dist.init_device_mesh("cpu", (1,))
        >>> layer = parallelize_module(ng.nn.Linear(64, 32), mesh, ng.parallel.ColwiseParallel())
        >>> layer(torch.randn(3, 64)).shape
        torch.Size([3, 32])
        >>> dist.destroy_process_group()
    """

    _AXIS = N_AXIS


class RowwiseParallel(_OnBlocks, torch_styles.RowwiseParallel):
    """Divides a layer's inputs among the ranks, as `ColwiseParallel` divides outputs.

    Example:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> from torch.distributed.tensor.parallel import parallelize_module
        >>> mesh = dist.init_device_mesh("cpu", (1,))
        >>> layer = parallelize_module(ng.nn.Linear(64, 32), mesh, ng.parallel.RowwiseParallel())
        >>> layer(torch.randn(3, 64)).shape
        torch.Size([3, 32])
        >>> dist.destroy_process_group()
    """

    _AXIS = K_AXIS
