"""vLLM's fused experts, on packed weights.

vLLM routes the tokens, runs any shared experts and sums over the ranks. Its loader for experts
goes by the names of quantisation methods, so each parameter has ours in its place.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from narrowgemm.checkpoint.experts import as_member
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.packed import PackedWeight
from narrowgemm.checkpoint.schemes import Scheme
from narrowgemm.conventions import DOWN, GATE, GATE_UP, UP
from narrowgemm.enums import ACTIVATIONS
from narrowgemm.errors import UnsupportedError
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.format import block_sides, element_of
from narrowgemm.integrations.vllm import parts
from narrowgemm.integrations.vllm.inventory import Inventory
from narrowgemm.integrations.vllm.options import ServingOptions
from narrowgemm.integrations.vllm.parts import Parts
from narrowgemm.integrations.vllm.spelling import TensorRole, is_usual, respelt, served_scheme
from narrowgemm.integrations.vllm.warming import Product
from narrowgemm.nn.experts import experts_product
from narrowgemm.nn.linear import Operands
from narrowgemm.operands.epilogue import Gated

_FIRST, _SECOND = "w13_", "w2_"
# The members that each of vLLM's names for a projection fills. gpt-oss has one for gate and up.
_MEMBER = {"w1": 0, "w3": 1, "w2": 0, "gpt_oss_w13": 0, "gpt_oss_w2": 0}
_GPT_OSS_LAYER = "GptOssRoutedExperts"
_GPT_OSS_ALPHA, _GPT_OSS_LIMIT = 1.702, 7.0


class NarrowgemmMoEMethod(FusedMoEMethodBase):
    """One layer's. `names` are those of its tensors in the inventory.

    Attributes:
        is_respelt: whether vLLM's model would not find its tensors, which must then come by `take`.
    """

    def __init__(
        self, layer: Any, inventory: Inventory, names: Sequence[str], options: ServingOptions
    ) -> None:
        super().__init__(layer.moe_config)
        self._label, self._options = layer.layer_name, options
        self._local_expert = layer.expert_map_manager.map_global_to_local
        stacks = _stacks(self._label, inventory, names)
        weights = [weight for stack in stacks for weight in stack.values()]
        is_gpt_oss = type(layer).__name__ == _GPT_OSS_LAYER
        self._interleaves = self.moe.activation.value == "swigluoai"  # any fused gate and up
        self._is_fused = _projection(next(iter(stacks[0]))) == GATE_UP
        in_blocks = all(each.scheme.data_in_blocks for each in weights)
        one_by_one = not self._is_fused and all(map(is_usual, weights))
        self.is_respelt = not (in_blocks if is_gpt_oss else one_by_one)
        self._schemes = [_one_scheme(self._label, each, self.is_respelt) for each in stacks]
        self._samples = [next(iter(each.values())) for each in stacks]
        if refusal := self._refusal(layer, names):
            raise UnsupportedError(f"narrowgemm cannot serve {self._label} {refusal}")
        self._is_interleaved = self._is_fused and self._interleaves
        self._activation = _activation(self._label, self.moe, self._is_interleaved)

        whole, ranks = self.moe.intermediate_size, self.moe.tp_size
        share, format = whole // ranks, self._schemes[1].format
        if is_gpt_oss and block_sides(format)[1]:  # the last rank may get fewer blocks
            block = block_sides(format)[1]
            share = ceil_div(ceil_div(whole, block), ranks) * block
        parts.require_whole_blocks(f"{self._label}.{DOWN}", format, whole, share)
        if share * (ranks - 1) >= whole:
            raise UnsupportedError(
                f"{self._label} has too few blocks for {ranks} ranks; use --enable-expert-parallel"
            )
        self._start = share * self.moe.tp_rank
        self._share = min(share, whole - self._start)

    def maybe_roundup_sizes(self, hidden_size: int, *_: Any, **__: Any) -> tuple[int, int]:
        return hidden_size, self._share

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **_: Any,
    ) -> None:
        share, (first, second) = self._share, self._samples
        count = 2 if isinstance(self._activation, Gated) else 1
        whole = self.moe.intermediate_size
        rows = whole * count if self._is_fused else whole
        for sample, shape in ((first, (rows, hidden_size)), (second, (hidden_size, whole))):
            if sample.shape[-2:] != shape:
                raise CheckpointError(f"{sample} has shape {sample.shape}; the config has {shape}")
        height = block_sides(first.scheme.format)[0]
        if height > 1 and whole % height and self._is_fused and not self._is_interleaved:
            raise UnsupportedError(f"gate and up share a tile of {first}, and cannot be told apart")
        cuts_tiles = height > 1 and share % height != 0 and (count > 1 or share != whole)
        widths = [share * count] if self._is_interleaved else [share] * count
        new = functools.partial(Parts, self._label, options=self._options, stack=(num_experts,))
        self._parts = {
            _FIRST: new(self._schemes[0], widths, hidden_size, stem=_FIRST, cuts_tiles=cuts_tiles),
            _SECOND: new(self._schemes[1], [hidden_size], share, stem=_SECOND),
        }
        self._names: list[str] = []
        for stem, each in self._parts.items():
            tensors = {name: (role, each.new_tensor(role)) for role, name in each.names.items()}
            if self.moe.has_bias:
                tensors[f"{stem}bias"] = (
                    TensorRole.bias,
                    torch.zeros(each.shape[:-1], dtype=params_dtype),
                )
            members = range(len(each.widths))
            places = frozenset(_place(e, member) for e in range(num_experts) for member in members)
            for name, (role, tensor) in tensors.items():
                param: Any = Parameter(tensor, requires_grad=False)
                param.role, param.stem, param.weight_loader = role, stem, self._load
                parts.track(param, places)
                layer.register_parameter(name, param)
                self._names.append(name)

    def take(self, layer: Any, name: str, given: PackedWeight | Tensor) -> None:
        """Loads a weight or a bias of the checkpoint, which is one expert's or a stack."""
        member, projection = as_member(name), _projection(name)
        stem = _SECOND if projection == DOWN else _FIRST
        each = self._parts[stem]
        shards = ("w2",) if stem == _SECOND else ("w1", "w3")[: len(each.widths)]
        if projection in (GATE, UP):
            shards = shards[:1] if projection == GATE else shards[-1:]
        for expert in [member.expert] if member else range(given.shape[0]):
            if self._local_expert(expert) < 0:
                continue
            if isinstance(given, Tensor):
                tensors = {f"{stem}bias": given if member else given[expert]}
            else:
                read = respelt(given if member else given.member(expert))
                tensors = {each.names[role]: tensor for role, tensor in read.items()}
            for key, tensor in tensors.items():
                for index, shard in enumerate(shards):
                    param = getattr(layer, key)  # a reload may replace it at any call
                    if each.is_one_per_member(param.role):
                        piece = tensor.flatten()[-index]  # the first row's, or the last one's
                    elif self._interleaves:  # a bias may be fused where the weights are not
                        piece = tensor[index :: len(shards)]
                    else:
                        piece = tensor.chunk(len(shards))[index]
                    param.weight_loader(param, piece, name, shard, expert)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in self._names:
            parts.require_filled(f"{self._label}.{name}", getattr(layer, name))
        for each in self._parts.values():
            each.finish(layer)
        for name in self._names:
            parts.start_again(getattr(layer, name))

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        # Other dtypes or strides could need a kernel that was not built at start-up.
        ids, weights = topk_ids.int().contiguous(), topk_weights.float().contiguous()
        return self._multiply(x.contiguous(), ids, weights, self._operands(layer))

    def product(self, layer: Any) -> Product:
        """How to rehearse the layer."""
        first, second = self._parts.values()
        top_k, has_map = self.moe.experts_per_token, layer.expert_map is not None
        return Product(
            kind=(first.kind, second.kind, self._activation, self.moe.has_bias, top_k, has_map),
            description=f"experts, {first.format} {list(first.shape)} "
            f"then {second.format} {list(second.shape)}",
            activations=first.activations,
            operands=self._operands(layer),
            run=self._run_on_zeros,
            # The experts of each rank see the tokens of all.
            replicas=self.moe.dp_size * self.moe.pcp_size,
        )

    def _operands(self, layer: Any) -> tuple[Operands, Operands, Tensor | None]:
        first, second = [
            each.operands(layer, getattr(layer, f"{stem}bias") if self.moe.has_bias else None)
            for stem, each in self._parts.items()
        ]
        return first, second, layer.expert_map

    def _multiply(self, x: Tensor, ids: Tensor, weights: Tensor, operands: Any) -> Tensor:
        first, second, expert_map = operands
        formats = self._parts[_FIRST].activations, self._parts[_SECOND].activations
        settings = self._options.settings
        return experts_product(
            x, ids, weights, (first, second), formats, self._activation, settings, expert_map
        )

    def _run_on_zeros(self, m: int, device: torch.device, operands: Any) -> Tensor:
        x = torch.zeros(m, self.moe.hidden_dim, dtype=self.moe.in_dtype, device=device)
        ids = torch.zeros(m, self.moe.experts_per_token, dtype=torch.int32, device=device)
        return self._multiply(x, ids, torch.zeros_like(ids, dtype=torch.float32), operands)

    def _load(
        self,
        param: Any,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int | None,
        return_success: bool = False,
    ) -> bool:
        """The parameters' `weight_loader`. Returns whether the expert is on this rank."""
        each, role = self._parts[param.stem], param.role
        tensor = loaded_weight if role == TensorRole.bias else each.received(role, loaded_weight)
        if shard_id is None:  # gpt-oss's loader brings a whole stack, already sharded
            target, places = param.data, param.places
        elif (expert := self._local_expert(expert_id)) < 0:
            return False
        else:
            member = _MEMBER[shard_id]
            size = param.shape[1] // len(each.widths)
            target = param.data[expert, member * size : (member + 1) * size]
            tensor = self._shard(each, role, tensor, len(target))
            places = frozenset([_place(expert, member)])
        if tensor.shape != target.shape:
            raise CheckpointError(
                f"{weight_name} has shape {tuple(tensor.shape)} on this rank; expected "
                f"{tuple(target.shape)}"
            )
        target.copy_(tensor)
        parts.note_filled(param, places)
        return True

    _load.supports_moe_loading = True  # type: ignore[attr-defined]

    def _shard(self, each: Parts, role: TensorRole, tensor: Tensor, rows: int) -> Tensor:
        """This rank's part of one projection of one expert, which has `rows` rows here."""
        if each.is_one_per_member(role):
            return tensor
        if role == TensorRole.data:
            tensor = tensor.flatten(1)  # gpt-oss's rows are split into blocks
        height, block = block_sides(each.format) if role == TensorRole.scale else (1, 0)
        if each.stem == _FIRST:
            start = self._start * each.widths[0] // self._share // height
            return tensor[start : start + rows]
        if role == TensorRole.bias:  # the ranks' results are summed
            return tensor if self.moe.tp_rank == 0 else torch.zeros_like(tensor)
        ends = self._start, self._start + self._share
        if role == TensorRole.data:
            return tensor[:, slice(*map(element_of(each.format).row_bytes, ends))]
        return tensor[:, ends[0] // block : ceil_div(ends[1], block)] if block else tensor

    def _refusal(self, layer: Any, names: Sequence[str]) -> str | None:
        moe, kind = self.moe, type(layer)
        parallel = moe.moe_parallel_config
        if moe.is_lora_enabled:
            return (
                "with LoRA, which adapts packed linear layers, and not packed experts. Name the "
                "linear layers with --lora-target-modules"
            )
        if parallel.enable_eplb:
            return "with --enable-eplb"
        if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
            return f"with --all2all-backend {parallel.all2all_backend}; use allgather_reducescatter"
        if layer.expert_map_manager.num_fused_shared_experts:
            return "with shared experts fused into it"
        has_own_loader = kind.weight_loader is not RoutedExperts.weight_loader
        if has_own_loader and kind.__name__ != _GPT_OSS_LAYER:
            return f"as a {kind.__name__}, which loads its weights in a way of its own"
        if odd := next((n for n in names if _projection(n) not in (GATE, UP, GATE_UP, DOWN)), None):
            return f"from {odd}, whose rows are in an order that the plugin does not know"
        members = {member.expert for member in map(as_member, names) if member}
        count = len(members) or self._samples[0].shape[0]
        if self.is_respelt and count != moe.num_logical_experts:
            return f"from {count} experts, where vLLM builds {moe.num_logical_experts}"
        is_compressed_stack = not members and self._samples[0].scheme.divides
        if is_compressed_stack and self._interleaves:
            return "from a stack in compressed-tensors' layout, which may or may not be interleaved"
        if not moe.has_bias and (bias := next((n for n in names if n.endswith("bias")), None)):
            return f"with {bias}, since vLLM builds these experts without biases"
        if layer.apply_router_weight_on_input and moe.experts_per_token != 1:
            return "with the router's weights on the input of several experts"
        return None


def _place(expert: int, member: int) -> str:
    return f"{'the up projection of ' * member}local expert {expert}"


def _projection(name: str) -> str:
    """gate_proj, up_proj, down_proj or gate_up_proj, for a weight or a bias."""
    member = as_member(name)
    return member.projection if member else name.rpartition(".")[2].removesuffix("_bias")


def _stacks(label: str, inventory: Inventory, names: Sequence[str]) -> list[dict[str, Any]]:
    """The weights of the first product, and those of the second."""
    stacks: list[dict[str, Any]] = [{}, {}]
    for name in names:
        if not name.endswith("bias"):
            stacks[_projection(name) == DOWN][name] = inventory.entries[name]
    if not all(stacks):
        raise UnsupportedError(f"narrowgemm cannot tell the projections of {label} by their names")
    if any(len(inventory.packed(list(stack))) < len(stack) for stack in stacks):
        raise _unlike(label)
    return stacks


def _one_scheme(label: str, stack: dict[str, PackedWeight], is_respelt: bool) -> Scheme:
    scheme, *others = {served_scheme(weight, is_respelt) for weight in stack.values()}
    if others:
        raise _unlike(label)
    return scheme


def _unlike(label: str) -> UnsupportedError:
    return UnsupportedError(f"narrowgemm cannot serve {label}: they are not all quantised alike")


def _activation(label: str, moe: Any, is_interleaved: bool) -> Gated | str:
    name, layout = moe.activation.value, "interleaved" if is_interleaved else "halves"
    limit, alpha, offset = moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    if name == "swigluoai":
        config = getattr(get_current_vllm_config().model_config, "hf_text_config", None)
        limit = limit or getattr(config, "swiglu_limit", _GPT_OSS_LIMIT)
        return Gated(layout=layout, alpha=_GPT_OSS_ALPHA, limit=limit, up_offset=1.0)
    if name == "swigluoai_uninterleave":
        return Gated(layout=layout, alpha=alpha or 1.0, limit=limit, up_offset=offset or 0.0)
    plain = name.removesuffix("_no_mul")
    is_usual = alpha in (None, 1) and not offset and (limit is None or name == "silu")
    if plain not in ACTIVATIONS or not is_usual:
        numbers = "" if is_usual else f", with limit {limit}, alpha {alpha} and beta {offset}"
        raise UnsupportedError(f"narrowgemm has no activation {name!r}{numbers}, for {label}")
    return Gated(name, layout=layout, limit=limit) if plain == name else plain
