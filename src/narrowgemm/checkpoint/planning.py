"""Which tensors of a float checkpoint are to be quantised, and why each other matrix is not."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from narrowgemm.checkpoint.experts import Member, Stack, as_member
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.conventions import DOWN
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.formats.format import Format
from narrowgemm.nn.mixing import Candidate, covering_names, require_effect
from narrowgemm.nn.names import matches
from narrowgemm.nn.optional_parts import parts_by_name
from narrowgemm.nn.options import Options, Packing
from narrowgemm.nn.selection import shape_refusal
from narrowgemm.nn.walking import check_skip

_BIAS = "it is a bias"


@dataclass(frozen=True)
class Role:
    """The part that a tensor plays. A module's tensors are quantised together, or not at all."""

    module: str
    left_because: str | None = None
    transposed: bool = False  # stored with N last
    stack: Stack | None = None  # for experts: the projections that the model holds as one matrix
    member: Member | None = None  # if the tensor is one expert's projection, not a whole stack
    packing: Packing | None = None  # None exactly if it is left

    @property
    def matrix(self) -> int:
        """Which of its layer's matrices it belongs to: 1 for experts' down projections, else 0."""
        return int(self.stack is not None and DOWN in self.stack.projections)


def plan(
    tensors: Mapping[str, Stored], known: Mapping[str, Role] | None, options: Options
) -> dict[str, Role]:
    """A role for each tensor of two or more axes.

    Args:
        known: the roles that the model gives, under these options. Without them, names tell all.
    """
    matrices = {name: tensor for name, tensor in tensors.items() if len(tensor.shape) > 1}
    if known is None:
        roles = _roles_by_name(matrices, options)
    else:
        roles = {name: known.get(name, Role(name, _BIAS)) for name in matrices}
    refusals: dict[str, str] = {}
    for name, role in roles.items():
        if role.packing and (refusal := _refusal(tensors[name], role, role.packing.format)):
            refusals.setdefault(role.module, refusal)
    for name, role in roles.items():
        if role.packing and role.module in refusals:
            roles[name] = replace(role, left_because=refusals[role.module], packing=None)
    return roles


def _roles_by_name(tensors: Mapping[str, Stored], options: Options) -> dict[str, Role]:
    check_skip(options.arguments.skip, options.skip, tensors)
    modules = {name: _module_of(name) for name in tensors}
    skipped = {
        modules[name]: f"{options.arguments.skip} names {pattern!r}"
        for pattern in options.skip
        for name in tensors
        if matches(pattern, [name])
    }
    reasons = {
        name: _unpackable(each) or skipped.get(modules[name]) for name, each in tensors.items()
    }
    left = {name: reason for name, reason in reasons.items() if reason}
    by_layer = parts_by_name([name.removesuffix(".weight") for name in tensors])
    parts = {name: by_layer[name.removesuffix(".weight")] for name in tensors if name not in left}
    candidates = {
        name: Candidate([[name]], options.reasons_to_leave(parts[name])) for name in parts
    }
    named, formats = covering_names(candidates, options), dict(options.named)
    packings = {}
    for name, candidate in candidates.items():
        if candidate.reasons and name not in named:
            left[name] = f"by its name, {candidate.reasons[0]}"
        else:
            format = formats[named[name]] if name in named else options.format
            packings[name] = options.packing(format, parts[name])
    require_effect(options, {name: named.get(name) for name in packings}, left)
    return {
        name: Role(modules[name], left.get(name), packing=packings.get(name)) for name in tensors
    }


def _module_of(name: str) -> str:
    member = as_member(name)
    return member.module if member and "expert" in member.module else name.removesuffix(".weight")


def _unpackable(tensor: Stored) -> str | None:
    if tensor.name.endswith("bias"):
        return _BIAS
    if len(tensor.shape) > 2:
        return "it has over two axes, and is no stack of experts that transformers knows"
    return None if tensor.name.endswith(".weight") else "it is not a layer's weight"


def _refusal(tensor: Stored, role: Role, format: Format) -> str | None:
    if tensor.dtype not in WIDE_DTYPES:
        return f"it has dtype {tensor.dtype}"
    shape = tensor.shape[1:] if role.stack and not role.member else tensor.shape
    return shape_refusal(format, shape[::-1] if role.transposed else shape)
