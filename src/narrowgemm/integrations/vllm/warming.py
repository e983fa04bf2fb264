"""Builds a served model's kernels before its first request, and says which they are."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgemm.formats.format import Format
from narrowgemm.hardware.target import Target
from narrowgemm.ops.warming import Rehearsal, discoveries, rehearse
from narrowgemm.torch_internals import pytree

_COUNTS_TO_REPORT = (1, 16, 256)


class Product(NamedTuple):
    """What one layer multiplies. `run` and `operands` are as in `Rehearsal`.

    Attributes:
        kind: layers of one kind need the same kernels.
        replicas: the number of batches whose tokens reach the layer together.
    """

    kind: Hashable
    description: str
    activations: Format | None
    operands: Any
    run: Callable[[int, torch.device, Any], object]
    replicas: int = 1


def warm_up(
    products: Mapping[str, Product],
    device: torch.device,
    counts: Callable[[str, int], Sequence[int]],
) -> Iterator[str]:
    """Yields a line for each kind of layer. `counts(name, replicas)` gives its token counts."""
    kinds: dict[Hashable, list[str]] = {}
    for name, product in products.items():
        kinds.setdefault(product.kind, []).append(name)
    rehearsals = []
    for names in kinds.values():
        product = products[names[0]]
        # An offloaded layer's tensors are on the CPU between calls.
        operands = pytree.tree_map_only(Tensor, lambda x: x.detach().to(device), product.operands)
        tokens = max((counts(name, product.replicas) for name in names), key=len)
        rehearsals.append(Rehearsal(product.run, operands, device, tokens))
    rehearse(rehearsals, shows_progress=False)
    for (first, *others), rehearsal in zip(kinds.values(), rehearsals, strict=True):
        product = products[first]
        inputs = f" on {product.activations} inputs" if product.activations else ""
        more = f" and {len(others)} more" if others else ""
        yield f"{first}{more}: {product.description}{inputs}: {_kernels(rehearsal)}"


def _kernels(rehearsal: Rehearsal) -> str:
    most, target = rehearsal.tokens[-1], Target.of(rehearsal.device)
    counts: dict[str, list[int]] = {}
    for m in (*(each for each in _COUNTS_TO_REPORT if each < most), most):
        found = next(discoveries(rehearsal._replace(tokens=[m]), target, lambda _: None))
        names = " and ".join(dict.fromkeys(choice.kernel.name for choice in found.choices))
        counts.setdefault(names, []).append(m)
    return "; ".join(f"{names} at M={','.join(map(str, at))}" for names, at in counts.items())
