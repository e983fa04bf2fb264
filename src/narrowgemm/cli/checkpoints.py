"""What the commands that open a checkpoint share."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.hub import DEFAULTS, HubOptions
from narrowgemm.cli.options import failure, parsing

Model = Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face hub.")]


def _hub_option(kind: Any, text: str, *flags: str) -> Any:
    option = typer.Option(*flags, help=text, show_default=False, rich_help_panel="The hub")
    return Annotated[kind, option]


Revision = Annotated[
    str | None,
    typer.Option(help="Of a hub name: a branch, tag or commit.", rich_help_panel="The hub"),
]
_HUB_OPTIONS = {
    "subfolder": _hub_option(str, "The model's folder, within the repository or folder."),
    "variant": _hub_option(str | None, "Read model.VARIANT.safetensors."),
    "token": _hub_option(
        str | None, "For a private model. Other users can see a command line, so prefer HF_TOKEN."
    ),
    "cache_dir": _hub_option(Path | None, "Where downloads are kept."),
    "local_files_only": _hub_option(bool, "Download nothing.", "--local-files-only"),
    "force_download": _hub_option(bool, "Download again what is cached.", "--force-download"),
}


def with_hub_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the hub's options, which it receives together as its parameter `hub`."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        with parsing():
            hub = HubOptions.take_from(given)
        command(**given, hub=hub)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "hub"]
    added = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=getattr(DEFAULTS, name), annotation=kind
        )
        for name, kind in _HUB_OPTIONS.items()
    ]
    vars(run)["__signature__"] = inspect.Signature(own + added)
    run.__annotations__ = {each.name: each.annotation for each in own + added}
    return run


@contextlib.contextmanager
def handling_files() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # as under `| head`, which is no fault
    except (CheckpointError, OSError) as error:
        raise failure(error, status=1) from None


def byte_size(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count} B"
