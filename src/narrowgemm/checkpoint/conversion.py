"""Quantises a float checkpoint into another, holding one matrix at a time."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.checkpoint import experts
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.folders import CONFIG, MODELOPT_CONFIG, stays_within
from narrowgemm.checkpoint.planning import Role
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.checkpoint.writer import Writer
from narrowgemm.formats import rules
from narrowgemm.formats.format import Format
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.ops.quantization import quantize
from narrowgemm.passes.relative_error import RelativeError

# Projections that servers join into one product.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_REWRITTEN_OR_HIDDEN = re.compile(r"model[.-].*safetensors|\.")
_WEIGHTS = re.compile(r"\.(safetensors|bin|pth?|ckpt|pkl|gguf|h5|msgpack|onnx\w*)(\.index\.json)?$")


class Converted(NamedTuple):
    """`error` is norm-wise, against the original. A stack has that of its worst expert."""

    name: str
    shape: tuple[int, ...]
    error: float


@dataclass(frozen=True)
class Conversion:
    tensors: Mapping[str, Stored]
    roles: Mapping[str, Role]
    format: Format
    scale_rule: str | None
    activations: Format | None
    share_scales: bool
    device: torch.device
    _largest_of: dict[tuple[Stored, ...], Tensor] = field(default_factory=dict, init=False)

    def write(self, name: str, writer: Writer) -> Converted | None:
        """None for a tensor that is copied as it is."""
        tensor, role = self.tensors[name], self.roles.get(name)
        if role is None or role.left_because:
            writer.add(name, tensor.read())
            return None
        if role.stack is None:
            packed, error = self._quantized(tensor, role, self._shared_scale(name))
            writer.add(name, packed, self.activations)
            return Converted(name, tensor.shape, error)
        errors = []
        for expert in range(tensor.shape[0]):
            packed, error = self._quantized(tensor.member(expert), role, None)
            errors.append(error)
            for projection, part in experts.split(packed, role.stack).items():
                member = experts.Member(role.module, expert, projection)
                writer.add(member.name, part, self.activations)
        return Converted(name, tensor.shape, max(errors))

    def _quantized(
        self, tensor: Stored, role: Role, global_scale: float | None
    ) -> tuple[ScaledTensor, float]:
        matrix = tensor.read().to(self.device)
        _largest(matrix, tensor)
        matrix = matrix.T.contiguous() if role.transposed else matrix
        packed = quantize(
            matrix, self.format, scale_rule=self.scale_rule, global_scale=global_scale
        )
        error = RelativeError()
        error.add_quantized(packed, matrix)
        return packed, error.value

    def _shared_scale(self, name: str) -> float | None:
        parent, _, own = name.removesuffix(".weight").rpartition(".")
        names = (f"{parent}.{each}.weight" for group in _SIBLINGS if own in group for each in group)
        family = tuple(self.tensors[each] for each in names if each in self.roles)
        if not (self.share_scales and family):
            return None
        if family not in self._largest_of:
            self._largest_of[family] = max(
                (_largest(each.read(), each) for each in family), key=float
            )
        reach = rules.global_range(self.format, rules.as_rule(self.scale_rule, self.format))
        return rules.stretch_to(reach, self._largest_of[family]).reciprocal().item()


def copy_side_files(folder: Path, writer: Writer) -> dict[str, str | None]:
    """The tokenizer and whatever else lies beside the weights. Says why any was not copied."""
    reasons: dict[str, str | None] = {}
    for file in sorted(folder.iterdir()):
        if file.name in (CONFIG, MODELOPT_CONFIG) or _REWRITTEN_OR_HIDDEN.match(file.name):
            continue
        if not stays_within(file, folder):
            reasons[file.name] = "it is a link out of the folder"
        elif not file.is_file():
            reasons[file.name] = "it is not a file"
        elif _WEIGHTS.search(file.name):
            reasons[file.name] = "it holds other weights, or a pickle"
        else:
            shutil.copyfile(file, writer.stage / file.name)
            reasons[file.name] = None
    return reasons


def _largest(matrix: Tensor, source: Stored) -> Tensor:
    largest = torch.stack(matrix.aminmax()).float().abs().max()
    if not largest.isfinite():
        raise CheckpointError(f"{source} holds NaN or Inf; leave it unquantised with --skip")
    return largest
