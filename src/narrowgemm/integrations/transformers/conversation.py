"""A conversation with a causal language model, whose replies arrive a piece at a time."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError
from torch import Tensor

from narrowgemm.integrations.transformers.language import context_length

# A character whose bytes are in several tokens decodes to this until the last has come.
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Reply(NamedTuple):
    """What is known of a reply once it has ended.

    Attributes:
        times: for each token, the seconds from the start of the work to its arrival.
        forgotten: how many of the oldest exchanges were dropped, to make room for this one.
        cut_by: "interrupt", "context" or "max_new_tokens". None if the model ended the reply.
    """

    times: list[float]
    forgotten: int
    cut_by: str | None


class Conversation:
    """Without a chat template there is no history: the model continues each message by itself.

    Args:
        settings: keywords of `generate`, which take the place of the model's own.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        system: str | None,
        max_new_tokens: int,
        settings: Mapping[str, Any],
    ) -> None:
        self.has_template = bool(tokenizer.chat_template)
        if system is not None and not self.has_template:
            raise ValueError("a system message needs a chat template, and the model has none")
        self._model, self._tokenizer = model, tokenizer
        self._max_new_tokens, self._settings = max_new_tokens, settings
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[dict[str, str]] = []
        # A fine-tune often ends its turns with a token that only its tokenizer declares.
        own = model.generation_config.eos_token_id
        ends = [*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id]
        self._ends = [each for each in ends if each is not None]

    def clear(self) -> None:
        self._history = []

    def reply(self, text: str, write: Callable[[str], None]) -> Reply:
        """Gives each piece of the reply to `write`. Ctrl-C ends the reply, and keeps what it said.

        Raises:
            ValueError: the message does not fit the context, or the template refuses it. The
                history is then unchanged.
        """
        messages, prompt, room = self._fitted(text)
        stream, cut_by = _Stream(self._tokenizer, self._ends, write), None
        ids = torch.tensor([prompt], device=self._model.device)
        try:
            self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                streamer=stream,
                max_new_tokens=room,
                max_length=None,
                num_beams=1,  # a beam is not known until it has ended, so it cannot be streamed
                eos_token_id=self._ends or None,
                pad_token_id=next(iter(self._ends), None),
                **self._settings,
            )
            if not stream.has_ended:
                cut_by = "max_new_tokens" if room == self._max_new_tokens else "context"
        except KeyboardInterrupt:
            cut_by = "interrupt"
        forgotten = (len(self._history) + 1 - len(messages)) // 2
        if self.has_template:
            self._history = [*messages, {"role": "assistant", "content": stream.written}]
        return Reply(stream.times, forgotten, cut_by)

    def _fitted(self, text: str) -> tuple[list[dict[str, str]], list[int], int]:
        """The latest messages that leave room for a reply, their tokens, and that room."""
        messages = [*self._history, {"role": "user", "content": text}]
        prompt, context = self._tokens(messages), context_length(self._model)
        if context is None:
            return messages, prompt, self._max_new_tokens
        wanted = min(self._max_new_tokens, context // 4)
        while len(prompt) + wanted > context and len(messages) > 1:
            messages = messages[2:]
            prompt = self._tokens(messages)
        if len(prompt) >= context:
            raise ValueError(
                f"the message makes a prompt of {len(prompt):,} tokens, which leaves no room for "
                f"a reply in the model's context of {context:,}"
            )
        return messages, prompt, min(self._max_new_tokens, context - len(prompt))

    def _tokens(self, messages: list[dict[str, str]]) -> list[int]:
        text = messages[-1]["content"]
        if self.has_template:
            try:
                text = self._tokenizer.apply_chat_template(
                    [*self._system, *messages], tokenize=False, add_generation_prompt=True
                )
            except TemplateError as error:
                raise ValueError(f"the model's chat template failed: {error}") from None
        # A template writes the special tokens itself.
        encoded = self._tokenizer(text, add_special_tokens=not self.has_template, verbose=False)
        return list(encoded["input_ids"])


class _Stream:
    """A `streamer` for `generate`, which decodes the whole reply at each token.

    transformers' `TextStreamer` starts again at each line, where some tokenizers drop a space.
    """

    def __init__(self, tokenizer: Any, ends: list[int], write: Callable[[str], None]) -> None:
        self.written, self.times, self.has_ended = "", list[float](), False
        self._tokenizer, self._ends, self._write = tokenizer, ends, write
        self._tokens: list[int] | None = None
        self._start = time.perf_counter()

    def put(self, value: Tensor) -> None:
        if self._tokens is None:  # the prompt comes first
            self._tokens = []
            return
        self.times.append(time.perf_counter() - self._start)
        tokens = value.flatten().tolist()
        self.has_ended = tokens[-1] in self._ends
        self._tokens += tokens[:-1] if self.has_ended else tokens
        if not (text := self._decoded()).endswith(_UNFINISHED):
            self._catch_up(text)

    def end(self) -> None:
        self._catch_up(self._decoded())

    def _decoded(self) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(self._tokens, **options))

    def _catch_up(self, text: str) -> None:
        piece, self.written = text[len(self.written) :], text
        self._write(piece)
