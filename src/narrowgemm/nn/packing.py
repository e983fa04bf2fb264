"""`quantize_model`."""

import dataclasses
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.nn import Module

from narrowgemm.calibration.settings import DEFAULT_TOKENS, CalibrationSettings, checked_source
from narrowgemm.calibration.store import Store
from narrowgemm.formats.format import Format
from narrowgemm.nn.calibrated import Calibration, shapes_of_calibration
from narrowgemm.nn.configuring import check_before_packing, configure
from narrowgemm.nn.marks import OWN_INPUTS, OWN_SCALE
from narrowgemm.nn.migration import PackIfStoredPacked, unpack_experts_stored_in_float
from narrowgemm.nn.offloading import hand_over, offloads
from narrowgemm.nn.optional_parts import is_pretrained
from narrowgemm.nn.options import Options, Packing
from narrowgemm.nn.packer import Packer
from narrowgemm.nn.pretrained import serve_pipelines
from narrowgemm.nn.rounding import Rounding, to_nearest
from narrowgemm.nn.selection import Selection, select_layers
from narrowgemm.nn.walking import Layer, Report, replace, require_layers


def quantize_model(
    model: Module,
    weights: Format | str | Mapping[str, Format | str] = "nvfp4",
    activations: Format | str | None = None,
    *,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    scale_rule: str | None = None,
    share_scales: bool = True,
    calibration: str | Iterable[Any] | None = None,
    calibration_tokens: int = DEFAULT_TOKENS,
    seed: int = 0,
    bits: float | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
) -> Report:
    """Packs a model's Linear layers and fused experts, in place. An error leaves it unchanged.

    Heads, embeddings, routers, and the towers beside a language model are left in float, unless
    they are asked for. Layers that train under a recipe are packed from their master weights.

    Args:
        weights: their format. For a mix, a mapping from names, as in `skip`, to formats. Its "*"
            is the format of all other layers, "nvfp4" by default. Of two names, the later wins.
        activations: a format that each layer quantises its input to.
        skip: more modules to leave: "down_proj", "layers.0", "layers.*.mlp".
        include: more parts to pack: "head", "embeddings" or "towers". Naming one in `weights`, as
            in `{"lm_head": "fp8"}`, does so too.
        scale_rule: as in `quantize`, for the weights. The default is "mse" for "nvfp4", "fp8_row"
            and "fp8_1x128", and otherwise that of `quantize`.
        share_scales: gives one NVFP4 global scale to the layers that servers fuse, such as q, k
            and v. Without it, vLLM and SGLang cannot open the saved model.
        calibration: rounds the weights so that the model's output changes least, and finds static
            input scales. It is "generated", for text that a language model writes itself, or an
            iterable of batches: each a tensor, or a tuple or mapping of the model's arguments.
        calibration_tokens: how many are generated.
        seed: of calibration's random numbers.
        bits: with calibration, the mean number of bits that a packed weight may take, scales
            included. The layers whose errors cost most get "fp8_row" until that is spent.
        precision, batch_invariant: as in `gemm`. If given, they are set on every packed layer.

    Returns:
        What was converted, and why each other module that holds a matrix was left.

    Raises:
        ValueError: a weight or an activation holds NaN or Inf, or there is nothing to pack.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 8))
        >>> ng.quantize_model(model, "mxfp4", skip="1")
        converted 1
          0: Linear with mxfp4 weights
        left 1
          1: skip names '1'
    """
    options = Options.of(
        weights,
        activations,
        skip=skip,
        include=include,
        scale_rule=scale_rule,
        share_scales=share_scales,
    )
    settings = CalibrationSettings(calibration_tokens, seed, bits)
    source = checked_source(calibration, model, settings)
    selection = select_layers(model, options)
    require_layers(selection.layers, selection.left, "pack")
    inputs = [
        (layer.module, packing.activations)
        for layer, packings in selection.packings.items()
        for packing in packings
    ]
    check_before_packing(model, inputs, precision, batch_invariant, source is not None)
    if source is None:
        report = pack_selected(model, selection, options)
    elif not _has_values(model, selection):
        report = pack_selected(model, selection, options, shapes_of_calibration)
    else:
        rounding = Calibration(model, selection.packings, options, settings)
        with tempfile.TemporaryDirectory(prefix="narrowgemm-") as folder:
            rounding.run(source, Store(Path(folder), is_resumable=False))
            check_before_packing(model, rounding.dynamic_inputs(), precision, batch_invariant)
            selection = selection._replace(packings=selection.packings | rounding.packings)
            report = pack_selected(model, selection, options, rounding)
        report = dataclasses.replace(report, kl=rounding.kl, uncalibrated=rounding.uncalibrated)
    configure(model, precision=precision, batch_invariant=batch_invariant or None)
    return report


def _has_values(model: Module, selection: Selection) -> bool:
    """A model on the meta device is packed only for its shapes."""
    weights = (layer.matrices[0].weight for layer in selection.layers)
    return bool(offloads(model)) or not all(weight.is_meta for weight in weights)


def pack_selected(
    model: Module, selection: Selection, options: Options, rounding: Rounding = to_nearest
) -> Report:
    packer = Packer(selection.packings, offloads(model), rounding)
    for group in packer.scale_groups(model) if options.share_scales else ():
        packer.share_scale(group)
    replace(model, [(layer.module, packer.pack(layer)) for layer in selection.layers])
    hand_over([layer.module for layer in selection.layers], packer.offloads)
    return finish_packing(model, selection, options)


def finish_packing(model: Module, selection: Selection, options: Options) -> Report:
    """Follows the replacement of the selected layers by packed ones."""
    if has_pretrained := any(map(is_pretrained, model.modules())):
        serve_pipelines()
    if has_pretrained and (tied := _tied_weights(selection)):
        # Otherwise the model's `tie_weights` would look for float weights, and raise.
        from narrowgemm.integrations.transformers.internals import untie

        untie(model, tied)  # type: ignore[arg-type]
    for layer in selection.layers:
        vars(layer.module)[OWN_INPUTS] = True
        if not options.share_scales:
            vars(layer.module)[OWN_SCALE] = True
    for layer in (each for each in selection.optional if not each.is_table):
        parent, _, child = layer.names[0].rpartition(".")
        hook = PackIfStoredPacked(child, options.format, options.activations)
        model.get_submodule(parent).register_load_state_dict_pre_hook(hook)
    if any(layer.experts for layer in selection.layers):
        model.register_load_state_dict_pre_hook(unpack_experts_stored_in_float)
    converted = {
        name: _description(layer, packings)
        for layer, packings in selection.packings.items()
        for name in layer.names
    }
    return Report(converted, selection.left)


def _tied_weights(selection: Selection) -> list[str]:
    names: dict[int, list[str]] = defaultdict(list)
    for layer in selection.layers:
        for matrix in layer.matrices:
            names[id(matrix.weight)] += [f"{name}.{matrix.name}" for name in layer.names]
    return [name for group in names.values() if len(group) > 1 for name in group]


def _description(layer: Layer, packings: tuple[Packing, ...]) -> str:
    weights = " and ".join(dict.fromkeys(str(each.format) for each in packings))
    inputs = " and ".join(dict.fromkeys(str(each.activations or "float") for each in packings))
    formats = f"{weights} weights" + ("" if inputs == "float" else f", {inputs} inputs")
    return f"{type(layer.module).__name__} with {formats}"
