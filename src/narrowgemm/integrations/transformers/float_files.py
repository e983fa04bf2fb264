"""A float checkpoint that transformers has found, from which one weight is read at a time.

transformers maps the files, and every page that it reads stays in the process until the last
tensor of that file has gone. A model's float weights would all be resident beside its packed ones.
"""

import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from narrowgemm.checkpoint.faults import brief
from narrowgemm.checkpoint.shards import Stored, tensors_in
from narrowgemm.integrations.transformers import internals
from narrowgemm.integrations.transformers.conversions import Derivation, derivations


class FloatFiles:
    """`sources` has each of the model's tensors that the files hold, in the model's own shape."""

    def __init__(
        self, model: PreTrainedModel, files: Sequence[str], rules: Iterable[Any], weights_only: bool
    ) -> None:
        self._model = model
        self._tensors: dict[str, Stored | Tensor] = {}
        for file in files:
            self._tensors |= _tensors_of(file, weights_only)
        self._refuse_codes()
        state = model.state_dict()
        self.sources: dict[str, Derivation] = {}
        self.results: dict[str, list[str]] = {}  # by a derivation's name, all that it makes
        for derivation in derivations(model, rules, self._tensors, state):
            try:
                made = derivation.run(model, self._empty)
            except Exception:  # transformers meets the same fault, and reports it
                continue
            if all(
                name in state and each.shape == state[name].shape for name, each in made.items()
            ):
                self.sources |= dict.fromkeys(made, derivation)
                self.results[derivation.name] = list(made)

    def read(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        def read_stored(source: str) -> Tensor:
            tensor = self._tensors[source]
            return (tensor.read() if isinstance(tensor, Stored) else tensor).to(device, dtype)

        return self.sources[name].run(self._model, read_stored)[name]

    def _empty(self, source: str) -> Tensor:
        return torch.empty(self._tensors[source].shape, device="meta")

    def _refuse_codes(self) -> None:
        """transformers skips a `quant_method` that it does not know, and reads codes as values."""
        for name, tensor in self._tensors.items():
            is_weight = name.endswith(("weight", "weight_packed", "_blocks"))
            is_code = tensor.dtype.itemsize == 1 if tensor.dtype.is_floating_point else is_weight
            if is_code:
                raise ValueError(
                    f"the checkpoint is already quantised: {brief(name)} is {tensor.dtype}. "
                    "Load it with narrowgemm.from_pretrained, and no NarrowConfig"
                )


def _tensors_of(file: str, weights_only: bool) -> Mapping[str, Stored | Tensor]:
    if file.endswith(".safetensors"):
        return tensors_in(Path(file))
    # A pickle's tensors are mapped. The oldest kind can only be read whole, so transformers does.
    is_mapped = zipfile.is_zipfile(file)
    return internals.load_state_dict(file, weights_only=weights_only) if is_mapped else {}
