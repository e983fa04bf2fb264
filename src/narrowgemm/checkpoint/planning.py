"""Which tensors of a float checkpoint are to be quantised, and why each other matrix is not."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from narrowgemm import conventions
from narrowgemm.checkpoint.experts import Member, Stack, as_member
from narrowgemm.checkpoint.parts import shape_refusal
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.errors import require_one_of
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.formats.format import Format
from narrowgemm.nn.names import matches

_LEFT_BY_NAME = {
    "it is the output head": rf"(^|\.)({'|'.join(conventions.OUTPUT_HEADS)})$",
    "its name is that of an embedding": conventions.EMBEDDING_PATTERN,
    "its name is that of a router": rf"\b({'|'.join(conventions.ROUTERS)})(\.layer)?$",
    "its name is that of a head": rf"(^|\.)({'|'.join(conventions.TASK_HEADS)})(\.[^\d.]+)?$",
}


@dataclass(frozen=True)
class Role:
    """The part that a tensor plays. A module's tensors are quantised together, or not at all."""

    module: str
    left_because: str | None = None
    transposed: bool = False  # stored with N last
    stack: Stack | None = None  # for experts: the projections that the model holds as one matrix
    member: Member | None = None  # if the tensor is one expert's projection, not a whole stack


def plan(
    tensors: Mapping[str, Stored],
    known: Mapping[str, Role],
    format: Format,
    skip: Sequence[str],
    layers: Collection[str],
) -> dict[str, Role]:
    """A role for each tensor of two or more axes. Those not `known` are judged by their names.

    `skip` may also name any of the model's `layers`, such as a tied head, that is not stored.
    """
    roles = {
        name: known.get(name) or _role_by_name(tensor)
        for name, tensor in tensors.items()
        if len(tensor.shape) > 1
    }
    reasons: dict[str, str] = {}
    for pattern in skip:
        matched = [
            role.module for name, role in roles.items() if matches(pattern, (name, role.module))
        ]
        if not matched and not matches(pattern, layers):
            parts = {part for name in roles for part in name.split(".")}
            require_one_of("--skip", pattern, parts, "the name of a layer of the checkpoint")
        reasons |= dict.fromkeys(matched, f"--skip names {pattern!r}")
    for name, role in roles.items():
        if not role.left_because and (refusal := _refusal(tensors[name], role, format)):
            reasons.setdefault(role.module, refusal)
    return {
        name: replace(role, left_because=role.left_because or reasons.get(role.module))
        for name, role in roles.items()
    }


def _role_by_name(tensor: Stored) -> Role:
    name, member = tensor.name, as_member(tensor.name)
    module = member.module if member and "expert" in member.module else name.removesuffix(".weight")
    if name.endswith("bias"):
        return Role(name, "it is a bias")
    if len(tensor.shape) > 2:
        return Role(
            name, "it has over two axes, and is no stack of experts that transformers knows"
        )
    if not name.endswith(".weight"):
        return Role(name, "it is not a layer's weight")
    layer = name.removesuffix(".weight")
    reasons = (reason for reason, pattern in _LEFT_BY_NAME.items() if re.search(pattern, layer))
    return Role(module, next(reasons, None))


def _refusal(tensor: Stored, role: Role, format: Format) -> str | None:
    if tensor.dtype not in WIDE_DTYPES:
        return f"it has dtype {tensor.dtype}"
    shape = tensor.shape[1:] if role.stack and not role.member else tensor.shape
    return shape_refusal(format, shape[::-1] if role.transposed else shape)
