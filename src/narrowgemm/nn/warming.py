"""`warm_up`: finds each distinct kind of packed layer, and says how to run it on zeros."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm import conventions
from narrowgemm.errors import UnsupportedError, require_bool, require_memory, wrong_type
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.formats.format import Format
from narrowgemm.nn.embedding import Embedding
from narrowgemm.nn.experts import Experts
from narrowgemm.nn.inputs import grouped_product, linear_product
from narrowgemm.nn.linear import Operands
from narrowgemm.nn.offloading import Offload, offloads
from narrowgemm.nn.settings import DEFAULT_SETTINGS, Settings
from narrowgemm.nn.weighted import Weighted, packed_holder
from narrowgemm.operands.call import check_operand
from narrowgemm.operands.groups import INDEX_DTYPES, Groups
from narrowgemm.operands.scaled_tensor import ScaledTensor, tensors_of
from narrowgemm.operands.stored_bits import PLAIN_TYPES
from narrowgemm.ops.warming import Rehearsal, rehearse
from narrowgemm.problem import ALIGNMENT
from narrowgemm.torch_internals import pytree


def warm_up(
    model_or_weight: Module | ScaledTensor,
    max_tokens: int,
    *,
    dtype: torch.dtype | None = None,
    top_k: int | None = None,
    precision: str | None = None,
    batch_invariant: bool | None = None,
    progress: bool = True,
) -> None:
    """Compiles, in parallel, every kernel that inference on 1 to `max_tokens` tokens can need.

    No such call then waits for a compiler. The model and the random generators are left as they
    were, and no hook runs.

    Args:
        model_or_weight: any module that holds packed layers, on the device where it will run. Or
            a weight for `gemm`, [N, K], or for `grouped_gemm`, [E, N, K].
        max_tokens: the most in one call, over the whole batch.
        dtype: of the tokens. By default that of each layer, and for a bare weight bf16 on a GPU
            and fp32 on a CPU. Under autocast, give autocast's.
        top_k: how many experts each token chooses. By default that of the router beside them, or
            of the model's config.
        precision, batch_invariant: for a bare weight, as in `gemm`. Layers have their own.
        progress: whether to show a progress bar, in a terminal or a notebook.

    Example:
        >>> model = torch.nn.Sequential(ng.nn.Linear(64, 32), torch.nn.ReLU(), ng.nn.Linear(32, 8))
        >>> ng.warm_up(model, max_tokens=256)
        >>> ng.warm_up(ng.quantize(torch.randn(8, 64), "nvfp4"), 256, dtype=torch.bfloat16)
    """
    require_bool("progress", progress)
    if isinstance(model_or_weight, Module) and (precision, batch_invariant) != (None, None):
        raise ValueError(
            "precision or batch_invariant is given with a module, whose layers have their own; "
            "set them with nn.configure, and then call warm_up without them"
        )
    settings = DEFAULT_SETTINGS.changed(precision, batch_invariant)
    rehearse(rehearsals_of(model_or_weight, max_tokens, dtype, top_k, settings), progress)


@torch.no_grad()
def rehearsals_of(
    model_or_weight: Module | ScaledTensor,
    max_tokens: int,
    dtype: torch.dtype | None = None,
    top_k: int | None = None,
    settings: Settings = DEFAULT_SETTINGS,
) -> list[Rehearsal]:
    """One for each distinct kind of layer. `settings` are those of a bare weight."""
    _check_count("max_tokens", max_tokens)
    if top_k is not None:
        _check_count("top_k", top_k)
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise wrong_type("dtype", dtype, "a torch.dtype")
    if dtype is not None and dtype not in WIDE_DTYPES:
        raise ValueError(f"dtype is {dtype}; expected one of {', '.join(map(str, WIDE_DTYPES))}")
    if isinstance(model_or_weight, ScaledTensor):
        layers = [_bare_weight(model_or_weight, dtype, settings)]
    elif isinstance(model_or_weight, Module):
        layers = list(_packed_layers(model_or_weight, dtype, top_k))
    else:
        raise wrong_type("model_or_weight", model_or_weight, "a torch.nn.Module or a ScaledTensor")
    if not layers:
        raise ValueError(
            f"this {type(model_or_weight).__name__} has no packed layer to warm up; "
            "pack it first, with quantize_model"
        )
    distinct = {layer.kind: layer for layer in layers}
    return [layer.rehearsal(range(1, max_tokens + 1)) for layer in distinct.values()]


class _PackedLayer(NamedTuple):
    """`run` is as in `Rehearsal`. `constants` is all that it depends on, besides its arguments."""

    run: Callable[[int, torch.device, Any], object]
    constants: Hashable
    operands: Any
    device: torch.device

    @property
    def kind(self) -> Hashable:
        """Layers of one kind need the same kernels."""
        leaves, structure = pytree.tree_flatten(self.operands)
        facts = [
            None if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() % ALIGNMENT)
            for x in leaves
        ]
        return self.constants, self.device, str(structure), *facts

    def rehearsal(self, tokens: range) -> Rehearsal:
        return Rehearsal(self._run_with_memory, self.operands, self.device, tokens)

    def _run_with_memory(self, m: int, device: torch.device, operands: Any) -> object:
        """Zeros stand in for an offloaded layer's tensors, for the length of the call."""

        def with_memory(x: Tensor) -> Tensor:
            return torch.zeros_like(x, device=device) if x.is_meta and device.type != "meta" else x

        return self.run(m, device, pytree.tree_map_only(Tensor, with_memory, operands))


def _check_count(argument: str, value: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise wrong_type(argument, value, "an int")
    if value < 1:
        raise ValueError(f"{argument} is {value}; expected a positive number")


def _bare_weight(
    weight: ScaledTensor, dtype: torch.dtype | None, settings: Settings
) -> _PackedLayer:
    check_operand("weight", weight)
    if weight.ndim not in (2, 3):
        raise ValueError(f"weight has shape {tuple(weight.shape)}; expected [N, K] or [E, N, K]")
    operands = Operands(weight, None, None)
    dtype = dtype or (torch.float32 if weight.device.type == "cpu" else torch.bfloat16)
    return _linear(operands, None, settings, dtype, _device_of("weight", operands, None))


def _packed_layers(
    model: Module, dtype: torch.dtype | None, top_k: int | None
) -> Iterator[_PackedLayer]:
    offloaded, modules = offloads(model), dict(model.named_modules())
    mixtures = [each for each in modules.values() if isinstance(each, Experts)]
    in_experts = {layer for each in mixtures for layer in each.modules()}
    for name, module in modules.items():
        label = name or f"this {type(module).__name__}"
        if isinstance(module, Embedding):  # a lookup needs no kernel of ours
            continue
        if isinstance(module, Experts):
            first, second = module.gate_up, module.down
            both = _operands_of(label, first), _operands_of(label, second)
            choices = top_k or _top_k_around(name, modules)
            tokens = dtype or packed_holder(first).dtype
            formats = first.activations, second.activations
            constants = module.activation, formats, module._settings(), choices, tokens
            run = functools.partial(_run_experts, module, choices, tokens)
            yield _PackedLayer(run, constants, both, _device_of(label, both, offloaded.get(first)))
        elif isinstance(module, Weighted) and module.format and module not in in_experts:
            operands = _operands_of(label, module)
            device = _device_of(label, operands, offloaded.get(module))
            holder = packed_holder(module)
            yield _linear(
                operands, module.activations, holder.settings, dtype or holder.dtype, device
            )


def _operands_of(name: str, layer: Weighted) -> Operands:
    """Under tensor parallelism, this rank's share."""
    weight, bias = layer._local_tensors()
    parts = tensors_of(weight) + ([] if bias is None else [bias])
    if any(type(part) not in PLAIN_TYPES for part in parts):
        raise UnsupportedError(
            f"{name} is sharded by FSDP or ExpertParallel, so its tensors are not at hand; "
            "under FSDP, call warm_up before sharding"
        )
    return Operands(weight, bias, layer.input_scale)


def _device_of(name: str, operands: Any, offload: Offload | None) -> torch.device:
    """Where the layer runs."""
    if offload is not None:
        return torch.empty(0, device=offload.hook.execution_device).device
    tensors = [x for x in pytree.tree_leaves(operands) if x is not None]
    if any(x.is_meta for x in tensors):
        raise ValueError(f"{name} is on the meta device; load it where it will run first")
    for tensor in tensors:
        require_memory(name, tensor)
    return tensors[0].device


def _top_k_around(name: str, modules: dict[str, Module]) -> int:
    """That of a module beside the experts, such as their router, or else of a config above."""
    parts = name.split(".") if name else []
    above = [modules[".".join(parts[:length])] for length in reversed(range(len(parts)))]
    configs = [getattr(each, "config", None) for each in above]
    for holder in (*(above[0].modules() if above else ()), *configs):
        for attribute in conventions.TOP_K_NAMES:
            if type(value := getattr(holder, attribute, None)) is int and value > 0:
                return value
    raise ValueError(
        f"nothing says how many of {name or 'the experts'} each token chooses; give top_k"
    )


def _linear(
    operands: Operands,
    format: Format | None,
    settings: Settings,
    dtype: torch.dtype,
    device: torch.device,
) -> _PackedLayer:
    run = functools.partial(_run_linear, format, settings, dtype)
    return _PackedLayer(run, (format, settings, dtype), operands, device)


def _run_linear(
    format: Format | None,
    settings: Settings,
    dtype: torch.dtype,
    m: int,
    device: torch.device,
    operands: Operands,
) -> None:
    weight, bias, input_scale = operands
    x = torch.zeros(m, weight.shape[-1], dtype=dtype, device=device)
    if weight.ndim == 2:
        linear_product(x, format, input_scale, weight, bias, settings)
        return
    for make, index_dtype in itertools.product((Groups.from_sizes, Groups.from_ends), INDEX_DTYPES):
        groups = make(torch.zeros(len(weight), dtype=index_dtype, device=device))
        grouped_product(x, format, input_scale, weight, bias, groups, settings=settings)


def _run_experts(
    experts: Experts,
    top_k: int,
    dtype: torch.dtype,
    m: int,
    device: torch.device,
    operands: tuple[Operands, Operands],
) -> None:
    """One kernel reads the ids and another the weights, so two calls cover all four pairs."""
    x = torch.zeros(m, operands[0].weight.shape[-1], dtype=dtype, device=device)
    for routing_dtypes in ((torch.int64, torch.float32), (torch.int32, dtype)):
        ids, weights = (torch.zeros(m, top_k, dtype=each, device=device) for each in routing_dtypes)
        experts._multiply(x, ids, weights, *operands)
