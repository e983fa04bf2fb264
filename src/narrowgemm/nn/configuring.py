"""`configure`."""

from collections.abc import Container, Iterable

from torch.nn import Module

from narrowgemm.errors import wrong_type
from narrowgemm.formats.format import Format
from narrowgemm.nn.inputs import require_invariant_input
from narrowgemm.nn.master_holder import NOT_INVARIANT
from narrowgemm.nn.recipes import RecipeProduct
from narrowgemm.nn.settings import DEFAULT_SETTINGS, Settings
from narrowgemm.nn.weighted import Weighted, packed_holder


def configure(
    model: Module, *, precision: str | None = None, batch_invariant: bool | None = None
) -> None:
    """Sets how every packed layer of a model multiplies. An error leaves the model unchanged.

    Args:
        precision, batch_invariant: as in `gemm`. None leaves each layer's as it is.

    Raises:
        ValueError: a layer cannot be batch-invariant, because it trains under a recipe, or takes
            its input's scale over the whole batch.

    Example:
        >>> model = torch.nn.Sequential(ng.nn.Linear(64, 32), torch.nn.ReLU(), ng.nn.Linear(32, 8))
        >>> ng.nn.configure(model, batch_invariant=True)
        >>> x = torch.randn(100, 64)
        >>> torch.equal(model(x)[7:8], model(x[7:8]))
        True
    """
    if not isinstance(model, Module):
        raise wrong_type("model", model, "a torch.nn.Module")
    for layer, settings in _changes(model, precision, batch_invariant, ignored=()):
        packed_holder(layer).set_settings(layer, settings)


def check_before_packing(
    model: Module,
    inputs: Iterable[tuple[Module, Format | None]],
    precision: str | None,
    batch_invariant: bool | None,
    is_calibrated: bool = False,
) -> None:
    """Raises what `configure` would, once the model is packed.

    Args:
        inputs: each module that will be packed, with a format that it will quantise inputs to.
        is_calibrated: whether those modules will get static input scales.
    """
    inputs = list(inputs)
    replaced = {each for module, _ in inputs for each in module.modules()}
    _changes(model, precision, batch_invariant, ignored=replaced)
    if batch_invariant:
        for _, format in inputs:
            require_invariant_input(format, is_calibrated)


def _changes(
    model: Module, precision: str | None, batch_invariant: bool | None, ignored: Container[Module]
) -> list[tuple[Weighted, Settings]]:
    """Each packed layer with its new settings, which are all checked."""
    DEFAULT_SETTINGS.changed(precision, batch_invariant)
    changes = []
    for name, module in model.named_modules():
        if module in ignored:
            continue
        if batch_invariant and isinstance(module, RecipeProduct):
            raise ValueError(f"in {name.rpartition('.')[0] or 'the model'}, {NOT_INVARIANT}")
        if isinstance(module, Weighted) and module.format is not None:
            holder = packed_holder(module)
            settings = holder.settings.changed(precision, batch_invariant)
            try:
                holder.check_settings(module, settings)
            except ValueError as error:
                raise ValueError(f"in {name or 'the model'}, {error}") from None
            changes.append((module, settings))
    return changes
