"""The folder of a PEFT adapter."""

from fnmatch import fnmatch
from pathlib import Path

from narrowgemm.checkpoint.documents import read_json
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    GENERATION_CONFIG,
    Location,
    OnlyAnAdapter,
    find_folder,
    hub_name,
)
from narrowgemm.checkpoint.hub import DEFAULTS, HubOptions
from narrowgemm.checkpoint.reader import Reader
from narrowgemm.checkpoint.shards import tensors_in
from narrowgemm.checkpoint.staging import ADAPTER_FILES, TEMPLATE_FILES, TOKENIZER_FILES

_BASE = "base_model_name_or_path"
_SETTINGS = (GENERATION_CONFIG, "*processor_config.json")


class Adapter:
    """An open adapter. It raises if the folder holds none, or one that is not safe to load."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.file = folder, folder / ADAPTER_WEIGHTS
        self.config = read_json(folder / ADAPTER_CONFIG)
        if self.config.has("megatron_config"):
            why = "none, since it makes PEFT import a named module"
            raise self.config.fault("megatron_config", why)
        if not self.file.is_file():
            pickled = any(folder.glob("adapter_model.bin"))
            remark = ". Pickled weights can run code, and are never read" * pickled
            raise CheckpointError(f"{self.config.file} has no {ADAPTER_WEIGHTS} beside it{remark}")
        self.tensors = tensors_in(self.file)

    def base(self) -> tuple[str, str | None]:
        """The model that it was trained on, and the revision of that if it is on the hub."""
        if not (name := self.config.get(_BASE, str, "")):
            raise CheckpointError("it names none")
        revision = self.config.get("revision", str, "") if hub_name(name) else None
        return name, revision or None

    @property
    def has_tokenizer(self) -> bool:
        return self._has(TOKENIZER_FILES)

    def provides(self, name: str) -> bool:
        """Whether a file of this folder belongs beside the merged model."""
        return _is_any(name, (*TOKENIZER_FILES, *TEMPLATE_FILES, *_SETTINGS))

    def outdates(self, name: str) -> bool:
        """Whether a file beside the base model is wrong for the merged one.

        A tokenizer's files go together: an old template or list of tokens would override the new.
        """
        templates = TEMPLATE_FILES if self.has_tokenizer or self._has(TEMPLATE_FILES) else ()
        return _is_any(name, (*ADAPTER_FILES, *templates, *TOKENIZER_FILES * self.has_tokenizer))

    def _has(self, patterns: tuple[str, ...]) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in patterns)


def open_adapter(path: Location, options: HubOptions = DEFAULTS) -> Adapter:
    """`options` are those of its base model, whose subfolder and variant do not apply."""
    return Adapter(find_folder(path, None, options.for_another_model()))


def open_model(
    path: Location, revision: str | None = None, options: HubOptions = DEFAULTS
) -> tuple[Reader, Adapter | None]:
    """If `path` holds only an adapter, the reader is that of the adapter's base model."""
    try:
        return Reader(path, revision, options), None
    except OnlyAnAdapter as found:
        adapter = Adapter(found.folder)
    try:
        reader = Reader(*adapter.base(), options.for_another_model())
        if (reader.folder / ADAPTER_CONFIG).exists():
            raise CheckpointError(f"{reader.folder} has an adapter of its own beside its weights")
    except CheckpointError as error:
        raise CheckpointError(
            f"the base model that {adapter.config.file} names cannot be used: {error}. Correct "
            f"its {_BASE}, or load the base and then call peft.PeftModel.from_pretrained"
        ) from error
    return reader, adapter


def tokenizer_folder(reader: Reader, adapter: Adapter | None) -> Path:
    """Training may have added tokens or a chat template, so an adapter's tokenizer comes first."""
    return adapter.folder if adapter is not None and adapter.has_tokenizer else reader.folder


def _is_any(name: str, patterns: tuple[str, ...]) -> bool:
    """A pattern's `*` does not reach into sub-folders, such as a trainer's checkpoints."""
    return any(fnmatch(name, each) and name.count("/") == each.count("/") for each in patterns)
