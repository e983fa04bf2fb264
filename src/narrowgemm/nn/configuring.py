"""`configure`."""

from torch.nn import Module

from narrowgemm.errors import wrong_type
from narrowgemm.nn.master_holder import NOT_INVARIANT
from narrowgemm.nn.recipes import RecipeProduct
from narrowgemm.nn.settings import DEFAULT_SETTINGS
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
    DEFAULT_SETTINGS.changed(precision, batch_invariant)
    changes = []
    for name, module in model.named_modules():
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
    for layer, settings in changes:
        packed_holder(layer).set_settings(layer, settings)
