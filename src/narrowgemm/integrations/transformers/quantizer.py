"""`NarrowConfig`, with which transformers' own `from_pretrained` packs a float model as it loads.

transformers loads all but the weights to pack. `quantize_model` itself then runs, and reads each of
those from the checkpoint when it needs it. So the two cannot differ in options or in bytes.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import PreTrainedModel

from narrowgemm.errors import unknown_keyword
from narrowgemm.formats.format import Format
from narrowgemm.integrations.transformers import internals
from narrowgemm.integrations.transformers.devices import Destination
from narrowgemm.integrations.transformers.float_files import FloatFiles
from narrowgemm.integrations.transformers.withholding import Withheld, WithholdingQuantizer
from narrowgemm.nn.offloading import Deferred, deferring
from narrowgemm.nn.options import Options
from narrowgemm.nn.packing import quantize_model
from narrowgemm.nn.walking import Report

METHOD = "narrowgemm"
_OPTIONS = inspect.Signature(list(inspect.signature(quantize_model).parameters.values())[1:])


@internals.register_quantization_config(METHOD)
class NarrowConfig(internals.QuantizationConfigMixin):
    """A `quantization_config` for transformers' `from_pretrained`, which then packs as it loads.

    The arguments are those of `quantize_model`, and so are the packed bytes. The float weights are
    read one layer at a time, and a `device_map` counts layers at their packed size. The model's
    `hf_quantizer.report` says what was packed.

    Example:
        >>> from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=2)
        >>> config = LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
        >>> LlamaForCausalLM(config).save_pretrained("float")
        >>> packing = ng.NarrowConfig("mxfp4", skip="down_proj")
        >>> model = AutoModelForCausalLM.from_pretrained("float", quantization_config=packing)
        >>> print(model.model.layers[0].mlp.up_proj.format)
        mxfp4
    """

    __signature__ = _OPTIONS

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("quant_method", None)  # which `to_dict` adds
        for name in options.keys() - _OPTIONS.parameters.keys():
            raise unknown_keyword(name, "NarrowConfig", _OPTIONS.parameters)
        bound = _OPTIONS.bind(*arguments, **options)
        bound.apply_defaults()
        self.quant_method: Any = METHOD
        for name, value in bound.arguments.items():
            # transformers copies a config, and each load reads it twice.
            setattr(self, name, list(value) if isinstance(value, Iterator) else value)
        checked = inspect.signature(Options.of).parameters
        Options.of(**{name: each for name, each in self._options().items() if name in checked})

    def _options(self) -> dict[str, Any]:
        """A config that was pickled before an option existed has its default."""
        return {
            name: vars(self).get(name, each.default) for name, each in _OPTIONS.parameters.items()
        }

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD} | _as_json(self._without_data()._options())

    def _without_data(self) -> Self:
        """Calibration data may be private, and configs are logged, printed and pickled."""
        config = copy.copy(self)
        if not isinstance(self._options()["calibration"], str | None):
            vars(config)["calibration"] = "batches that are not kept"
        return config

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """transformers copies a model's config often, and the data is not copied with it."""
        data = self._options()["calibration"]
        config = copy.copy(self)
        vars(config).update(copy.deepcopy(vars(self), memo | {id(data): data}))
        return config


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_as_json(each) for each in value]
    return str(value) if isinstance(value, Format) else value


@internals.register_quantizer(METHOD)
class NarrowQuantizer(WithholdingQuantizer):
    """Stays with the model as its `hf_quantizer`, so pickles name this class.

    Attributes:
        report: what `quantize_model` returned.
    """

    quantization_config: NarrowConfig

    def __init__(self, quantization_config: NarrowConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.report: Report | None = None
        self._weights_only = True
        self._found: tuple[PreTrainedModel, list[str]] | None = None
        self._files: FloatFiles | None = None

    def validate_environment(self, *arguments: Any, **options: Any) -> None:
        self._weights_only = options.get("weights_only", self._weights_only)

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "NarrowConfig cannot pack a model that transformers shards as it loads. Use a "
                "device_map, or load the model whole and shard it with narrowgemm.parallel"
            )
        self._found = model, options.get("checkpoint_files") or []

    def update_weight_conversions(self, weight_conversions: Any, *model: Any) -> Any:
        """The first hook at which the checkpoint's names can be matched to the model's."""
        if self._found is not None:
            (model_, files), self._found = self._found, None
            self._files = FloatFiles(model_, files, weight_conversions, self._weights_only)
            sizes = _packed_sizes(model_, self.quantization_config)
            self.withhold(model_, _to_withhold(model_, sizes, self._files))
        return weight_conversions

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **options: Any) -> Any:
        files, self._files = self._files, None
        assert files is not None
        for name, found, needed in self.misshapen(model):
            raise ValueError(
                f"the checkpoint's {name} has shape {tuple(found)}, and the model needs "
                f"{tuple(needed)}. With a quantization_config, this release of transformers does "
                "not apply ignore_mismatched_sizes"
            )
        destinations = self.restore(model)
        weights = {
            destination: _UnreadTensors(files, name, model.get_submodule(name), destination)
            for name, destination in destinations.items()
        }
        with deferring({each.module: Deferred(each, to.receive) for to, each in weights.items()}):
            self.report = quantize_model(model, **self.quantization_config._options())
        for destination, each in weights.items():
            if each.name not in self.report.converted:  # its values may have changed the choice
                each.load()
            destination.resume()
        self.quantization_config = self.quantization_config._without_data()
        vars(model.config)["quantization_config"] = self.quantization_config
        return model

    def dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> Any:
        """What the model's own `dequantize` calls."""
        from narrowgemm.integrations.dequantizing import dequantize_model  # which imports this

        return dequantize_model(model if dtype is None else model.to(dtype))

    @property
    def is_qat_trainable(self) -> bool:
        """Otherwise `Trainer` refuses to train the float parts, such as norms and heads."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True


class _UnreadTensors(Mapping[str, Tensor]):
    """A module's tensors. Its matrices are read whenever they are asked for."""

    def __init__(
        self, files: FloatFiles, name: str, module: Module, destination: Destination
    ) -> None:
        self.name, self.module, self._files, self._device = name, module, files, destination.device
        self._own = dict(module.named_parameters(recurse=False))

    def __getitem__(self, key: str) -> Tensor:
        own = self._own[key]
        if not own.is_meta:
            return own.detach()
        return self._files.read(f"{self.name}.{key}", own.dtype, self._device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)

    def load(self) -> None:
        for key, tensor in self.items():
            self.module.register_parameter(key, Parameter(tensor))


def _packed_sizes(model: PreTrainedModel, config: NarrowConfig) -> dict[str, int]:
    """Packs a copy that has no values. So a bad option also raises before anything is loaded."""
    twin = copy.deepcopy(model)
    twin.tie_weights()
    with torch.device("cpu"):
        report = quantize_model(twin, **config._options())
    # Which layers a budget of bits will widen is not known yet, so each counts at the mean.
    bits, sizes = config._options()["bits"] or 0, {}
    for name in report.converted:
        state = twin.get_submodule(name).state_dict().values()
        packed = sum(each.nbytes for each in state if not each.is_floating_point())
        weights = sum(each.numel() for each in model.get_submodule(name).parameters(recurse=False))
        sizes[name] = max(packed, int(weights * bits / 8))
    return sizes


def _to_withhold(
    model: PreTrainedModel, sizes: Mapping[str, int], files: FloatFiles
) -> dict[str, Withheld]:
    """transformers loads the other layers that will be packed, which it must tie or initialise."""
    ties = internals.tied_weights(model)
    tied = ties.keys() | set(ties.values())
    matrices = {}
    for name in sizes:
        own = [key for key, _ in model.get_submodule(name).named_parameters(recurse=False)]
        if all(f"{name}.{key}" in files.sources and f"{name}.{key}" not in tied for key in own):
            matrices[name] = [key for key in own if not key.endswith("bias")]
    # A stored matrix may be split among several layers, and is withheld from all or from none.
    weights = {f"{name}.{key}" for name, keys in matrices.items() for key in keys}
    return {
        name: Withheld(keys, sizes[name])
        for name, keys in matrices.items()
        if all(
            weights.issuperset(files.results[files.sources[f"{name}.{key}"].name]) for key in keys
        )
    }
