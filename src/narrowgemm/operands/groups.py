"""`Groups`: how a grouped product is divided along M or K. The sizes stay on the device."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.enums import GROUP_AXES, GROUP_KINDS, GroupKind, unhandled
from narrowgemm.errors import require_memory, require_one_of, require_tensor, wrong_type
from narrowgemm.torch_internals import pytree

INDEX_DTYPES = (torch.int32, torch.int64)
Context = tuple[str, str, int | None]


@dataclass(frozen=True, eq=False)
class Groups:
    """Built by `from_sizes`, `from_ends`, `from_starts` or `masked`, from int32 or int64 tensors.

    The tensor is held, not copied, and read at each product, so a CUDA graph sees new values.
    Products clamp the values into range and order; `validate` raises instead.

    With `axis="m"` a product is M-grouped: each group is consecutive rows of `a`, with its own
    matrix of `b`. With `axis="k"` it is K-grouped: each group is a span of K, with its own result.

    Example:
        >>> groups = ng.Groups.from_sizes(torch.tensor([3, 0, 5]))
        >>> experts = ng.quantize(torch.randn(3, 16, 64), "nvfp4")
        >>> ng.grouped_gemm(torch.randn(8, 64), experts, groups).shape
        torch.Size([8, 16])
    """

    kind: str
    values: Tensor
    axis: str = "m"
    total: Tensor | int | None = None

    def __post_init__(self) -> None:
        require_one_of("kind", self.kind, GROUP_KINDS)
        require_one_of("axis", self.axis, GROUP_AXES)

    @staticmethod
    def from_sizes(sizes: Tensor, axis: str = "m") -> "Groups":
        """Takes each group's length. The groups are consecutive, and the first starts at zero."""
        return _checked("sizes", sizes, axis)

    @staticmethod
    def from_ends(ends: Tensor, axis: str = "m") -> "Groups":
        """Running totals without a leading zero, as torch's grouped products take them."""
        return _checked("ends", ends, axis)

    @staticmethod
    def from_starts(starts: Tensor, total: Tensor | int, axis: str = "m") -> "Groups":
        """`total` is where the last group ends."""
        check_indices("starts", starts)
        if isinstance(total, Tensor):
            require_tensor("total", total, INDEX_DTYPES)
            if total.numel() != 1 or total.device != starts.device:
                raise ValueError(
                    f"total has shape {tuple(total.shape)} on {total.device}; "
                    f"expected one element on {starts.device}, like starts"
                )
        elif not isinstance(total, int):
            raise wrong_type("total", total, "an int or a tensor of one")
        return _checked("starts", starts, axis, total)

    @staticmethod
    def masked(counts: Tensor) -> "Groups":
        """Matrix e of a stack holds `counts[e]` live rows, at its top."""
        return _checked("counts", counts, "m")

    def __len__(self) -> int:
        return self.values.shape[0]

    def to(self, device: torch.device | str | int) -> "Groups":
        """The same groups on another device."""
        _require_memory(self)
        place = torch.device(device)
        total = self.total.to(place) if isinstance(self.total, Tensor) else self.total
        return Groups(self.kind, self.values.to(place), self.axis, total)

    def validate(self, extent: int | None = None) -> None:
        """Raises where a product would clamp. It reads the values, so it waits for the device.

        Args:
            extent: the M, or the K, that the groups must fit in.
        """
        _require_memory(self)
        values = self.values.tolist() + ([] if self.total is None else [int(self.total)])
        end = 0
        for i, value in enumerate(values):
            name = f"{self.kind}[{i}]" if i < len(self) else "total"
            least = end if self.kind in (GroupKind.ends, GroupKind.starts) else 0
            if value < least:
                fault = "negative" if value < 0 else "out of order"
                raise ValueError(f"{name} is {value}, which is {fault}; expected at least {least}")
            end = end + value if self.kind == GroupKind.sizes else value
            if extent is not None and end > extent:
                raise ValueError(f"{name} reaches {end}, past the end; expected at most {extent}")


def check_indices(argument: str, indices: Tensor, ndim: int = 1) -> None:
    require_tensor(argument, indices, INDEX_DTYPES, "an int32 or int64 tensor")
    if indices.ndim != ndim:
        raise ValueError(f"{argument} has shape {tuple(indices.shape)}; expected {ndim}-D")


def along(groups: Groups, axis: str) -> Groups:
    """The same groups, M-grouped or K-grouped."""
    return Groups(groups.kind, groups.values, axis, groups.total)


def spans(groups: Groups, extent: int) -> tuple[Tensor, Tensor]:
    """Each group's start and end, clamped as the kernels clamp them, on the device."""
    values = groups.values.long().clamp(0, extent)
    match groups.kind:
        case GroupKind.counts:
            return torch.zeros_like(values), values
        case GroupKind.sizes:
            edges = F.pad(values.cumsum(0).clamp(max=extent), (1, 0))
        case GroupKind.ends:
            edges = F.pad(values, (1, 0)).cummax(0).values
        case GroupKind.starts:
            given = groups.total
            assert given is not None
            given = given if isinstance(given, Tensor) else min(max(given, 0), extent)
            total = (values.new_zeros(1) + given).reshape(1).clamp(0, extent)
            edges = torch.cat([values, total]).cummax(0).values
        case _:
            raise unhandled(groups.kind)
    return edges[:-1], edges[1:]


def group_of_rows(groups: Groups, rows: int) -> Tensor:
    """Each row's group, or len(groups) for a row in none: [rows], or [E, rows] when masked."""
    starts, ends = spans(groups, rows)
    row, count = torch.arange(rows, device=ends.device), len(groups)
    if groups.kind == GroupKind.counts:
        return torch.where(
            row < ends[:, None], torch.arange(count, device=ends.device)[:, None], count
        )
    group = groups_ended_by(row, ends)
    return group.masked_fill(row < starts[0], count) if count else group


def groups_ended_by(positions: Tensor, ends: Tensor) -> Tensor:
    """How many of the sorted `ends` are at or before each position."""
    # `ends - 1` in place of right=True makes a new tensor. `ends` is a slice, and before torch
    # 2.13, Inductor on a GPU ignores a slice's offset here.
    return torch.searchsorted(ends - 1, positions)


def _require_memory(groups: Groups) -> None:
    """Their storage may have been freed since they were checked."""
    require_memory("groups.values", groups.values)
    if isinstance(groups.total, Tensor):
        require_memory("groups.total", groups.total)


def _checked(kind: str, values: Tensor, axis: str, total: Tensor | int | None = None) -> Groups:
    check_indices(kind, values)
    return Groups(kind, values, axis, total)


def _flatten(groups: Groups) -> tuple[list[Tensor], Context]:
    if isinstance(groups.total, Tensor):
        return [groups.values, groups.total], (groups.kind, groups.axis, None)
    return [groups.values], (groups.kind, groups.axis, groups.total)


def _unflatten(tensors: Iterable[Tensor], context: Context) -> Groups:
    values, *rest = tensors
    return Groups(context[0], values, context[1], rest[0] if rest else context[2])


def _flatten_with_keys(groups: Groups) -> tuple[list[tuple[Any, Tensor]], Context]:
    tensors, context = _flatten(groups)
    return list(zip(map(pytree.GetAttrKey, ("values", "total")), tensors, strict=False)), context


pytree.register_pytree_node(
    Groups,
    _flatten,
    _unflatten,
    serialized_type_name="narrowgemm.Groups",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=_flatten_with_keys,
)
