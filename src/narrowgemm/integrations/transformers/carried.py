"""What `from_pretrained` read and the model has no place for, kept for `save_pretrained`.

Pickled models hold these classes, so their module, names and fields must stay.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm.checkpoint import experts
from narrowgemm.checkpoint.hub import DEFAULTS, HubOptions
from narrowgemm.checkpoint.packed import PackedWeight
from narrowgemm.checkpoint.reader import Entry, Reader
from narrowgemm.formats.format import Format
from narrowgemm.integrations.transformers.sources import Source
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor

# A plain attribute is outside `state_dict` and untouched by `.to()`, and is copied and pickled.
_ATTRIBUTE = "narrowgemm_carried"


@dataclass(frozen=True)
class Inputs:
    """How a checkpoint declares that a packed weight's input is quantised.

    `scale` is the calibrated one, as an fp32 multiplier. It is None where scales are found at run
    time, and where the stored one is not finite and above zero.
    """

    format: Format
    scale: Tensor | None


@dataclass(frozen=True)
class Carried:
    """Every tensor here is on the CPU, and owns its memory.

    Attributes:
        source: the folder that was loaded, as an absolute path. It may since have been deleted.
        hub_name: the repository that `source` is a snapshot of, if it was fetched.
        unused: tensors that the model lacks, such as draft layers, by their name in
            `checkpoint.load`.
        inputs: for each packed weight that declares them. An unused weight is under its name in
            `unused`. A layer's is under the model's own name, as "{module}.weight" or
            "{module}.{expert}.{gate_proj, up_proj or down_proj}.weight".
        cache_scales: those of a quantised KV cache, as they were stored.
        cache_scheme: the config's declaration of that cache, with its keys as they were spelt:
            `kv_cache_scheme`, `kv_cache_quant_algo`, both or neither.
        method: the `quant_method` whose conventions the last two follow.
        hub_options: with which more of that repository can be fetched.
    """

    source: Path
    hub_name: str | None
    unused: dict[str, Operand]
    inputs: dict[str, Inputs]
    cache_scales: dict[str, Tensor]
    cache_scheme: dict[str, Any]
    method: str | None
    hub_options: HubOptions = DEFAULTS


def carried_by(model: Module) -> Carried | None:
    """None for a model that we neither loaded nor saved. PEFT's wrappers forward to theirs."""
    return getattr(model, _ATTRIBUTE, None)


def keep(model: Module, carried: Carried) -> None:
    vars(model)[_ATTRIBUTE] = carried


def carry(
    model: Module, reader: Reader, unused: Mapping[str, Entry], layers: Mapping[str, list[Source]]
) -> None:
    inputs = {
        name: _inputs_of(entry) for name, entry in unused.items() if isinstance(entry, PackedWeight)
    }
    for module, sources in layers.items():
        for source in sources:
            inputs |= _layer_inputs(module, source)
    carried = Carried(
        source=reader.folder.resolve(),
        hub_name=reader.hub_name,
        unused={name: _picklable(entry.read()) for name, entry in unused.items()},
        inputs={name: each for name, each in inputs.items() if each},
        cache_scales={each.name: each.read() for each in reader.cache_scales},
        cache_scheme=dict(reader.method.cache_scheme) if reader.method else {},
        method=reader.method.name if reader.method else None,
        hub_options=replace(reader.hub_options, force_download=False),
    )
    keep(model, carried)


def _picklable(tensor: Operand) -> Operand:
    """`pickle` cannot load tensors of torch's 8-bit float dtypes, so their bytes are kept."""
    if isinstance(tensor, Tensor):
        return tensor
    scale = tensor.scale.view(torch.uint8) if tensor.scale.itemsize == 1 else tensor.scale
    data = tensor.data.view(torch.uint8)
    return ScaledTensor(data, scale, tensor.format, global_scale=tensor.global_scale)


def _inputs_of(weight: PackedWeight) -> Inputs | None:
    format, scale = weight.read_inputs()
    return None if format is None else Inputs(format, scale)


def _layer_inputs(module: str, source: Source) -> Iterator[tuple[str, Inputs | None]]:
    if source.stack is None:
        yield f"{module}.weight", _shared_inputs(source.weights)
        return
    whole = _inputs_of(source.weights[0])
    for expert in range(source.weights[0].shape[0] if source.is_whole else len(source.parts)):
        for index, projection in enumerate(source.stack.projections):
            own = whole
            if not source.is_whole:
                parts = source.parts[expert]
                own = _shared_inputs(parts if source.rows is not None else [parts[index]])
            elif whole and whole.scale is not None and whole.scale.ndim:
                own = Inputs(whole.format, whole.scale[expert])
            yield experts.Member(module, expert, projection).name, own


def _shared_inputs(weights: Sequence[PackedWeight]) -> Inputs | None:
    """Of weights that are joined into one. The largest of their scales clips none of them."""
    first, *others = declared = [_inputs_of(weight) for weight in weights]
    if first is None or any(each is None or each.format != first.format for each in others):
        return None
    scales = [each.scale for each in declared if each and each.scale is not None]
    return Inputs(
        first.format, max(scales, key=Tensor.item) if len(scales) == len(weights) else None
    )
