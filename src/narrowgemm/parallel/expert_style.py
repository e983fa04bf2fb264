"""`ExpertParallel`, for torch's `parallelize_module`."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle

from narrowgemm.errors import wrong_type
from narrowgemm.nn.experts import Experts, Update, fits_moe
from narrowgemm.nn.inputs import autocast
from narrowgemm.nn.linear import GroupedLinear
from narrowgemm.nn.own_steps import OwnGate
from narrowgemm.nn.stored import from_stored
from narrowgemm.nn.weighted import packed_holder
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.parallel.cuts import distribute, local
from narrowgemm.parallel.experts import moe


class ExpertParallel(ParallelStyle):
    """Gives each rank an equal share of a `narrowgemm.nn.Experts`. Each brings its own tokens.

    Example:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> from torch.distributed.tensor.parallel import parallelize_module
        >>> mesh = dist.init_device_mesh("cpu", (1,))
        >>> experts = ng.nn.Experts(ng.nn.GroupedLinear(4, 64, 64), ng.nn.GroupedLinear(4, 32, 64))
        >>> experts = parallelize_module(experts, mesh, ng.parallel.ExpertParallel())
        >>> experts(torch.randn(2, 64), torch.tensor([[0], [3]]), torch.ones(2, 1)).shape
        torch.Size([2, 64])
        >>> dist.destroy_process_group()
    """

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        if type(module) is not Experts:
            raise wrong_type("module", module, "a narrowgemm.nn.Experts that is not yet sharded")
        if isinstance(module.activation, OwnGate):
            raise ValueError(
                f"the experts run {module.activation!r}; expected an activation that moe has"
            )
        share, spare = divmod(module.num_experts, device_mesh.size())
        if spare:
            raise ValueError(
                f"the module has {module.num_experts} experts; "
                f"expected a multiple of the {device_mesh.size()} ranks"
            )
        layers = module.gate_up, module.down
        if not fits_moe(layers, module.gate_up.input_scale, module.down.input_scale):
            raise ValueError(
                "the experts have static input scales, or two input formats; "
                "expected inputs that are quantised dynamically to one format, or not at all"
            )
        for layer in layers:
            tensors = layer._parameters | layer._buffers
            stacks = [name for name, each in tensors.items() if each is not None and each.ndim]
            distribute(layer, dict.fromkeys(stacks, (0, share)), device_mesh, self.src_data_rank)
        vars(module)["mesh"] = device_mesh
        module.__class__ = ShardedExperts
        return module


class ShardedExperts(Experts):
    """What an `Experts` becomes under `ExpertParallel`."""

    mesh: DeviceMesh

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        gate_up_update: Update | None = None,
        down_update: Update | None = None,
    ) -> Tensor:
        if gate_up_update is not None or down_update is not None:
            raise ValueError(
                "experts under ExpertParallel take no adapter; shard them with FSDP, or merge it "
                "with `narrowgemm quantize BASE --adapter DIR`"
            )
        y: Tensor = moe(
            autocast(hidden_states),
            _local_weight(self.gate_up),
            _local_weight(self.down),
            top_k_index,
            top_k_weights,
            group=self.mesh.get_group(),
            activation=self.activation,
            gate_up_bias=local(self.gate_up.bias),
            down_bias=local(self.down.bias),
            input_format=self.gate_up.activations,
            precision=self.precision,
            batch_invariant=self.batch_invariant,
        )
        return y.to(hidden_states.dtype)


def _local_weight(layer: GroupedLinear) -> ScaledTensor:
    holder = packed_holder(layer)
    data, scale, global_scale = map(local, holder.parts(layer))
    return from_stored(data, scale, global_scale, holder.format, holder.padding)
