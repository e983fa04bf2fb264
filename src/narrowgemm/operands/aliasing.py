"""Refuses an `out` that would overwrite itself, or what the product still has to read."""

from collections.abc import Callable, Sequence

from torch import Tensor

from narrowgemm.errors import bytes_spanned
from narrowgemm.operands.call import Call, named_tensors

Argument = tuple[Call, str, Tensor]


def check_aliasing(calls: Sequence[Call]) -> None:
    """Each `out` may be its own `c`, element for element, and must share nothing else."""
    for neighbours in _sharing_memory(calls):
        for call, name, out in neighbours:
            if name == "out":
                _check_out(call, out, neighbours)


def apartness_test(tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """A fast test, for tensors laid out like these, that the last one overlaps no other.

    It compares whole ranges of addresses, so False means only that `check_aliasing` must decide.
    """
    *others, out = tensors
    if _overlaps_itself(out):
        return lambda tensors: False
    length = bytes_spanned(out)
    reaches = [(i, bytes_spanned(tensor)) for i, tensor in enumerate(others)]

    def is_apart(tensors: Sequence[Tensor]) -> bool:
        start = tensors[-1].data_ptr()
        for i, reach in reaches:  # noqa: SIM110, since a generator takes longer
            if -length < start - tensors[i].data_ptr() < reach:
                return False
        return True

    return is_apart


def _sharing_memory(calls: Sequence[Call]) -> list[list[Argument]]:
    """Clusters of tensors whose address ranges overlap, whatever storages they belong to."""
    spans = [
        (tensor.data_ptr(), bytes_spanned(tensor), (call, name, tensor))
        for call in calls
        for name, tensor in named_tensors(call)
        if tensor.numel()
    ]
    clusters: list[list[Argument]] = []
    end = 0
    for start, size, argument in sorted(spans, key=lambda span: span[0]):
        if start >= end:
            clusters.append([])
        clusters[-1].append(argument)
        end = max(end, start + size)
    return clusters


def _check_out(call: Call, out: Tensor, neighbours: list[Argument]) -> None:
    if not out.is_contiguous() and _overlaps_itself(out):
        raise ValueError(
            f"out has strides {out.stride()} for shape {tuple(out.shape)}, so its elements "
            "share memory; expected a place for each"
        )
    for other, name, tensor in neighbours:
        if other is call and (name == "out" or (name == "c" and _same_elements(out, tensor))):
            continue
        if _may_overlap(out, tensor):
            raise ValueError(
                f"out shares memory with {name}; expected memory of its own, or exactly c's"
            )


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride in bytes and the size of each axis that has several elements, innermost first."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted((stride * tensor.element_size(), size) for stride, size in pairs if size > 1)


def _reach(tensor: Tensor, axes: list[tuple[int, int]]) -> int:
    """The bytes that these axes of the tensor span."""
    return tensor.element_size() + sum(stride * (size - 1) for stride, size in axes)


def _overlaps_itself(tensor: Tensor) -> bool:
    axes = _axes(tensor)
    return any(stride < _reach(tensor, axes[:i]) for i, (stride, _) in enumerate(axes))


def _same_elements(out: Tensor, c: Tensor) -> bool:
    alike = out.data_ptr() == c.data_ptr() and out.element_size() == c.element_size()
    strides = zip(out.shape, out.stride(), c.stride(), strict=True)
    return alike and out.shape == c.shape and all(size == 1 or x == y for size, x, y in strides)


def _may_overlap(first: Tensor, second: Tensor) -> bool:
    distance = second.data_ptr() - first.data_ptr()
    first_axes, second_axes = _axes(first), _axes(second)
    if not -_reach(second, second_axes) < distance < _reach(first, first_axes):
        return False
    # Two blocks of columns from one buffer have overlapping ranges and no element in common. That
    # shows in their positions within a row, whose length in bytes is one of the strides.
    for pitch in {stride for stride, _ in first_axes + second_axes if stride}:
        first_width = _reach(first, [axis for axis in first_axes if axis[0] % pitch])
        second_width = _reach(second, [axis for axis in second_axes if axis[0] % pitch])
        if first_width <= distance % pitch <= pitch - second_width:
            return False
    return True
