"""What a writer knows of the model whose tensors it writes."""

import re
from collections.abc import Mapping

from narrowgemm import conventions
from narrowgemm.checkpoint.contents import OPENS, Contents, Loader, Outcome, PackedLayer, Verdict
from narrowgemm.checkpoint.experts import Member
from narrowgemm.checkpoint.planning import Role
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.formats.format import NVFP4
from narrowgemm.nn.optional_parts import TABLES, parts_by_name
from narrowgemm.nn.options import Options
from narrowgemm.nn.siblings import sibling_groups

# transformers keeps the names of a dense model that is built like Llama. Its head is lm_head.
_LLAMA_LAYER = re.compile(r"model\.layers\.\d+\.(self_attn|mlp)\.\w+_proj(_with_mqa)?")


class ModelView:
    """Goes by the checkpoint's names alone. A subclass asks transformers, if it is there."""

    def roles(self, tensors: Mapping[str, Stored], options: Options) -> dict[str, Role] | None:
        """The part that each tensor of a float checkpoint plays, if the model is known."""
        return None

    def other_names(self, layer: str) -> set[str]:
        """What a loader's own model may call a layer of the checkpoint."""
        return set()

    def stored_name(self, member: Member) -> str:
        """The name under which this architecture's checkpoints hold an expert's projection."""
        return member.name

    def with_ties(self, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
        """Adds the tied weights that are not stored, since a mix of formats may untie them."""
        return dict(tensors)

    def with_rearranged(
        self, tensors: Mapping[str, Stored], options: Options, loader: Loader | None
    ) -> dict[str, Stored]:
        """Where the model rearranges tensors into weights that are to be packed, those weights.

        Args:
            loader: one that must open the output. For a server, a dense matrix that the model
                splits or transposes stays as it is stored, in float.
        """
        return dict(tensors)

    def stored_halves(self, layer: str) -> Mapping[str, str]:
        """The names of gate and up, if checkpoints hold a dense layer of the model as those two."""
        return {}

    def saved_names(
        self, tensors: Mapping[str, Stored], roles: Mapping[str, Role]
    ) -> dict[str, str]:
        """The name to write each tensor under. A second copy of a tied weight gets none."""
        return {name: name for name in tensors}

    def float_layers(self, contents: Contents) -> set[str]:
        """The model's unpacked Linear layers, some of which are tied and so are not stored."""
        return {conventions.OUTPUT_HEADS[0]}

    def sibling_groups(self, contents: Contents) -> list[list[str]]:
        return sibling_groups({name: each.shape[1] for name, each in contents.packed.items()})

    def split_layers(self, contents: Contents) -> list[str]:
        """The packed layers that the architecture's checkpoints hold as part of a larger tensor."""
        return []

    def packed_tables(self, contents: Contents) -> list[str]:
        """The packed layers that are embeddings."""
        parts = parts_by_name(contents.packed)
        return [name for name in contents.packed if not TABLES.isdisjoint(parts[name])]

    def transformers_verdict(self, contents: Contents) -> Verdict:
        # A checkpoint's own code names its modules as they are stored, and fuses no experts. But
        # transformers may gain the architecture later, and then drop NVFP4 experts' global scales.
        has_own_code = "auto_map" in contents.config
        is_untied = contents.config.get("tie_word_embeddings") is False
        tables = self.packed_tables(contents)

        def is_known_to_load(layer: PackedLayer) -> bool:
            if layer.name in tables:
                return False
            if layer.member:
                return has_own_code and layer.format != NVFP4
            return (has_own_code and is_untied) or bool(_LLAMA_LAYER.fullmatch(layer.name))

        if all(map(is_known_to_load, contents.packed.values())) and not contents.has_adapter:
            return OPENS
        reason = "it is not installed, or lacks this architecture, so its result cannot be checked"
        return Verdict(Outcome.unchecked, reason)
