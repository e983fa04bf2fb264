"""`quantize_model`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from narrowgemm.errors import wrong_type
from narrowgemm.formats.format import Format, as_format
from narrowgemm.formats.rules import as_rule
from narrowgemm.nn.experts import Experts
from narrowgemm.nn.fused import Matrix
from narrowgemm.nn.linear import GroupedLinear, Linear
from narrowgemm.nn.offloading import Offload, hand_over, offloads
from narrowgemm.nn.selection import select_layers
from narrowgemm.nn.siblings import amax_of, merged, shared_global_scale, sibling_groups
from narrowgemm.nn.stored import keys_for
from narrowgemm.nn.walking import Layer, Report, replace, require_layers
from narrowgemm.nn.weighted import Weighted, tied_layer
from narrowgemm.ops.quantization import quantize

# Set on a layer that was packed with `share_scales=False`, so that saving need not ask again.
OWN_SCALE = "keeps_own_global_scale"


def quantize_model(
    model: Module,
    weights: Format | str = "nvfp4",
    activations: Format | str | None = None,
    *,
    skip: str | Iterable[str] = (),
    scale_rule: str | None = None,
    share_scales: bool = True,
) -> Report:
    """Packs a model's Linear layers and fused experts, in place. An error leaves it unchanged.

    Heads and routers are left in float. Layers that train under a recipe are packed from their
    master weights.

    Args:
        weights: their format.
        activations: a format that each layer quantises its input to.
        skip: more modules to leave: "down_proj", "layers.0", "layers.*.mlp".
        scale_rule: as in `quantize`, for the weights.
        share_scales: gives one NVFP4 global scale to the layers that servers fuse, such as q, k
            and v. Without it, vLLM and SGLang cannot open the saved model.

    Returns:
        What was converted, and why each other module that holds a matrix was left.

    Raises:
        ValueError: a weight holds NaN or Inf, or there is nothing to pack.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 8))
        >>> ng.quantize_model(model, "mxfp4", skip="1")
        converted 1
          0: Linear with mxfp4 weights
        left 1
          1: skip names '1'
    """
    format = as_format(weights, "weights")
    input_format = None if activations is None else as_format(activations, "activations")
    as_rule(scale_rule, format)
    if not isinstance(share_scales, bool):
        raise wrong_type("share_scales", share_scales, "a bool")
    layers, left, optional = select_layers(model, skip, format)
    require_layers(layers, left, "pack")
    packer = _Packer(format, input_format, scale_rule, offloads(model))
    if share_scales and format.scale == "e4m3":
        packer.share_scales(model, layers)
    replace(model, [(layer.module, packer.pack(layer)) for layer in layers])
    hand_over([layer.module for layer in layers], packer.offloads)
    if not share_scales:
        for layer in layers:
            vars(layer.module)[OWN_SCALE] = True
    for layer in optional:
        parent, _, child = layer.names[0].rpartition(".")
        hook = PackIfStoredPacked(child, format, input_format)
        model.get_submodule(parent).register_load_state_dict_pre_hook(hook)
    formats = f"{format} weights" + ("" if input_format is None else f", {input_format} inputs")
    converted = {
        name: f"{type(layer.module).__name__} with {formats}"
        for layer in layers
        for name in layer.names
    }
    return Report(converted, left)


@dataclass
class _Packer:
    """Builds the packed modules, and changes nothing in the model."""

    format: Format
    activations: Format | None
    scale_rule: str | None
    offloads: Mapping[Module, Offload]
    # Both go by the identity of a float weight, so that tied layers stay tied.
    _global_scales: dict[int, float] = field(default_factory=dict)
    _packed: dict[tuple[int, bool], Weighted] = field(default_factory=dict)

    def share_scales(self, model: Module, layers: list[Layer]) -> None:
        dense = {name: each for each in layers for name in each.names if each.is_dense}
        by_weight = {id(layer.matrices[0].weight): layer for layer in dense.values()}
        in_features = {name: layer.in_features for name, layer in dense.items()}
        groups = sibling_groups(in_features, model)
        for group in merged([id(dense[name].matrices[0].weight) for name in g] for g in groups):
            members = [by_weight[key] for key in group]
            amaxes = [self._amax(each, self._read(each, each.matrices[0])) for each in members]
            if amaxes := [amax for amax in amaxes if amax is not None]:
                scale = shared_global_scale(amaxes, self.format, self.scale_rule)
                self._global_scales |= dict.fromkeys(group, scale)

    def pack(self, layer: Layer) -> Module:
        first, *rest = [self._pack_matrix(layer, matrix) for matrix in layer.matrices]
        if layer.experts is None:
            return first
        return Experts(first, rest[0], layer.experts.activation)  # type: ignore[arg-type]

    def _pack_matrix(self, layer: Layer, matrix: Matrix) -> Weighted:
        key, values = (id(matrix.weight), matrix.transposed), self._read(layer, matrix)
        weight, bias = values.k_last()
        if key in self._packed:
            return tied_layer(self._packed[key], bias)
        self._amax(layer, values)
        global_scale = self._global_scales.get(id(matrix.weight))
        packed = quantize(
            weight, self.format, scale_rule=self.scale_rule, global_scale=global_scale
        )
        kind = Linear if weight.ndim == 2 else GroupedLinear
        self._packed[key] = kind.from_weight(
            packed, bias, activations=self.activations, dtype=weight.dtype
        )
        return self._packed[key]

    def _read(self, layer: Layer, matrix: Matrix) -> Matrix:
        """The matrix with its values, which a hook may be keeping."""
        if (offload := self.offloads.get(layer.module)) is None:
            return matrix
        bias = matrix.bias
        if bias is not None:
            bias = Parameter(offload.read(matrix.bias_name), bias.requires_grad)
        return matrix._replace(weight=offload.read(matrix.name), bias=bias)

    def _amax(self, layer: Layer, matrix: Matrix) -> Tensor | None:
        """None for a weight without values. Raises for one that cannot be quantised."""
        if matrix.weight.is_meta or matrix.weight.numel() == 0:
            return None
        if not (amax := amax_of(matrix.weight)).isfinite():
            where = f"{layer.names[0]}.{matrix.name}".lstrip(".")
            raise ValueError(f"{where} holds NaN or Inf; expected finite values, or it in skip")
        return amax


@dataclass(frozen=True)
class PackIfStoredPacked:
    """A hook before `load_state_dict`, on the parent of a layer that was left in float by choice.

    In version 1 `state_dict`s such layers are packed. Pickled models hold this class.
    """

    child: str
    format: Format
    activations: Format | None

    def __call__(self, parent: Module, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        codes = keys_for(self.format, self.activations).data
        if any(f"{prefix}{self.child}.{part}{codes}" in state for part in ("", "down.")):
            module = parent.get_submodule(self.child)
            packer = _Packer(self.format, self.activations, None, {})
            layers = select_layers(module).layers
            replace(parent, [(layer.module, packer.pack(layer)) for layer in layers])
