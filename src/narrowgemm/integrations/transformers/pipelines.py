"""Has transformers' `pipeline` find the tokenizer, or the processors, of a packed model.

It looks for them only beside a model that it is given by name. A packed model is given as an
object, since transformers would unpack its checkpoint. Importing this module is what does it.
"""

from torch.nn import Module

from narrowgemm.integrations.transformers.carried import carried_by
from narrowgemm.integrations.transformers.internals import name_pipeline_models
from narrowgemm.nn.pretrained import packed_layers


def _source_of(model: object) -> str | None:
    if not isinstance(model, Module):
        return None
    # Its snapshot is of the right revision and subfolder, and needs no token.
    if (carried := carried_by(model)) is not None and carried.source.is_dir():
        return str(carried.source)
    name = getattr(model, "name_or_path", None)
    return name if name and packed_layers(model) else None


name_pipeline_models(_source_of)
