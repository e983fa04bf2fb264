"""`narrowgemm chat`."""

import contextlib
import dataclasses
import importlib
import math
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer

import narrowgemm
from narrowgemm.checkpoint.adapters import open_adapter, open_model, tokenizer_folder
from narrowgemm.checkpoint.hub import DEFAULTS, HubOptions
from narrowgemm.cli import options
from narrowgemm.cli.checkpoints import Revision, handling_files, with_hub_options
from narrowgemm.cli.report import printable
from narrowgemm.errors import require_one_of

if TYPE_CHECKING:
    from narrowgemm.integrations.transformers.conversation import Conversation, Reply

_OWN = "the model's"
_CLEAR = "/clear"
# Every control character but the tab and the line feed. A terminal takes them as commands.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CUTS = {
    "interrupt": "interrupted",
    "context": "cut short, since the model's context is full",
    "max_new_tokens": "cut short by --max-new-tokens",
}


@with_hub_options
def chat(
    model: Annotated[
        str, typer.Argument(help="A model or an adapter: a folder, or a name on the hub.")
    ],
    adapter: Annotated[
        str | None, typer.Option(help="A PEFT adapter to apply, whichever base model it names.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most in one reply.")] = 1024,
    temperature: Annotated[
        float | None, typer.Option(help="0 always takes the likeliest token.", show_default=_OWN)
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(help="Sample from tokens with this much probability.", show_default=_OWN),
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Sample from this many tokens.", show_default=_OWN)
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(help="1 is no penalty.", show_default=_OWN)
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(help=f"One of {', '.join(options.MODEL_DTYPES)}.", show_default=_OWN),
    ] = None,
    revision: Revision = None,
    device: options.Device = None,
    hub: HubOptions = DEFAULTS,
) -> None:
    """Talk to a model. Each line is a message; replies go to stdout, and their speed to stderr."""
    with options.parsing():
        place = options.as_device(device)
        require_one_of("--dtype", dtype, (None, *options.MODEL_DTYPES))
        settings = _settings(temperature, top_p, top_k, repetition_penalty)
    with options.parsing(), handling_files():
        from narrowgemm.integrations.transformers.conversation import Conversation

        loaded, tokenizer = _load(model, adapter, revision, hub, dtype=dtype, device=place)
        conversation = Conversation(loaded, tokenizer, system, max_new_tokens, settings)
    if seed is not None:
        torch.manual_seed(seed)
    if not conversation.has_template:
        _remark("The model has no chat template, so it continues each line by itself.")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if sys.stdin.isatty():
        _at_a_terminal(conversation)
    else:
        _from_a_pipe(conversation)


def _settings(
    temperature: float | None, top_p: float | None, top_k: int | None, penalty: float | None
) -> dict[str, Any]:
    """The keywords for `generate`. Any option of sampling turns sampling on."""
    if temperature is not None and not 0 <= temperature < math.inf:
        raise ValueError(f"--temperature is {temperature}; expected 0 or more")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"--top-p is {top_p}; expected a number above 0, and at most 1")
    if penalty is not None and not 0 < penalty < math.inf:
        raise ValueError(f"--repetition-penalty is {penalty}; expected a number above 0")
    settings: dict[str, Any] = {} if penalty is None else {"repetition_penalty": penalty}
    if temperature == 0:
        return settings | {"do_sample": False}
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    given = {name: value for name, value in sampling.items() if value is not None}
    return settings | given | ({"do_sample": True} if given else {})


def _load(
    path: str, adapter_path: str | None, revision: str | None, hub: HubOptions, **keywords: Any
) -> tuple[Any, Any]:
    """The model and its tokenizer. An adapter's own tokenizer comes before the base model's."""
    from narrowgemm.integrations.transformers.adapters import apply_adapter
    from narrowgemm.integrations.transformers.language import load_tokenizer, require_causal

    reader, own = open_model(path, revision, hub)
    added = None if adapter_path is None else open_adapter(adapter_path, hub)
    tokenizer = load_tokenizer(tokenizer_folder(reader, added or own))
    hub = dataclasses.replace(hub, force_download=False)  # the reader has just done so
    model = narrowgemm.from_pretrained(path, revision=revision, **keywords, **vars(hub))
    require_causal(model)
    if added is not None:
        apply_adapter(model, added)
    return model, tokenizer


def _at_a_terminal(conversation: "Conversation") -> None:
    _remark(f"Ctrl-C stops a reply, {_CLEAR} forgets the conversation, and Ctrl-D leaves.")
    for line in _typed_lines():
        if line.strip() == _CLEAR:
            conversation.clear()
        elif line.strip():
            try:
                _answer(conversation, line)
            except ValueError as error:  # the next message may fit
                _remark(f"error: {error}")


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # Windows has none
        importlib.import_module("readline")  # which gives `input` its editing keys and history
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    _remark("")


def _from_a_pipe(conversation: "Conversation") -> None:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict")  # type: ignore[union-attr]
    try:
        for line in filter(str.strip, sys.stdin):
            if _answer(conversation, line.rstrip("\r\n")).cut_by == "interrupt":
                raise KeyboardInterrupt
    except ValueError as error:
        raise options.failure(error, status=1) from None


def _answer(conversation: "Conversation", message: str) -> "Reply":
    reply = conversation.reply(message, _write)
    _write("\n")
    if reply.forgotten:
        _remark(f"To fit the model's context, the oldest {2 * reply.forgotten} messages are gone.")
    _remark(f"[{', '.join(_figures(reply))}]")
    return reply


def _figures(reply: "Reply") -> Iterator[str]:
    """The first token waits for the whole prompt, so the rate is that of the others."""
    times = reply.times
    yield f"{len(times)} token{'s' * (len(times) != 1)}"
    if len(times) > 1:
        yield f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
    if times:
        yield f"{times[0]:.2f} s to the first"
    if reply.cut_by:
        yield _CUTS[reply.cut_by]


def _write(text: str) -> None:
    print(_CONTROL.sub(lambda found: printable(found[0]), text), end="", flush=True)


def _remark(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
