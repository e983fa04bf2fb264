"""A real language model, packed: its perplexity, and how fast it generates."""

import copy
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgemm.bench import timing
from narrowgemm.bench.rows import PerplexityRow, SpeedRow
from narrowgemm.bench.setup import BenchJob, Setup
from narrowgemm.checkpoint.reader import Reader
from narrowgemm.errors import require_one_of
from narrowgemm.evaluation.scores import score
from narrowgemm.evaluation.texts import DEFAULT_TOKENS, WINDOW, default_text, windows_of
from narrowgemm.formats.format import Format
from narrowgemm.formats.rules import model_rule, rules_for
from narrowgemm.nn.packing import quantize_model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT_TOKENS, _NEW_TOKENS = 16, 32


class LanguageModel:
    """A float checkpoint, and the tokens of a text that every Python has."""

    def __init__(self, name: str) -> None:
        from narrowgemm.integrations.transformers import from_pretrained
        from narrowgemm.integrations.transformers.language import load_tokenizer

        reader = Reader(name)
        if reader.packed:
            raise ValueError(f"--model {name} is already quantised; expected a float model")
        self.load = functools.partial(from_pretrained, reader.folder)
        tokenizer = load_tokenizer(reader.folder)
        self.windows = windows_of(default_text(), tokenizer, WINDOW, DEFAULT_TOKENS)


def perplexity_jobs(
    setup: Setup, source: LanguageModel, quick: bool, wanted_rules: Sequence[str]
) -> list[BenchJob]:
    cases = []
    for format in setup.formats:
        rules = list(rules_for(format))
        chosen = [rule for rule in rules if rule in wanted_rules] or [model_rule(format)]
        cases += [(format, rule) for rule in (chosen if wanted_rules or quick else rules)]
    for rule in wanted_rules:
        known = dict.fromkeys(each for format in setup.formats for each in rules_for(format))
        require_one_of("--scale-rule", rule, known)
    windows = source.windows[:1] if quick else source.windows

    def run() -> Iterator[PerplexityRow]:
        plain = source.load(setup.dtype, setup.device)
        yield PerplexityRow(_name(setup.dtype), None, None, *_score(plain, windows))
        for format, rule in cases:
            model = copy.deepcopy(plain)
            quantize_model(model, format, setup.activations, scale_rule=rule)
            inputs = None if setup.activations is None else str(setup.activations)
            yield PerplexityRow(str(format), rule, inputs, *_score(model, windows))

    return [BenchJob("perplexity", 1 + len(cases), run)]


def generation_jobs(setup: Setup, source: LanguageModel, quick: bool) -> list[BenchJob]:
    """On a CPU either bf16 or fp32 may be faster, so float and packed models are timed in both."""
    dtypes = (torch.bfloat16, torch.float32) if setup.device.type == "cpu" else (setup.dtype,)
    prompt = source.windows[0][None, :_PROMPT_TOKENS].to(setup.device)
    count = _NEW_TOKENS // 8 if quick else _NEW_TOKENS

    def run() -> Iterator[SpeedRow]:
        models: dict[tuple[Format | None, torch.dtype], Any] = {
            (None, dtype): source.load(dtype, setup.device) for dtype in dtypes
        }
        for format in setup.formats:
            packed = copy.deepcopy(models[None, dtypes[0]])
            quantize_model(packed, format, setup.activations)
            models[format, dtypes[0]] = packed
            models |= {(format, dtype): copy.deepcopy(packed).to(dtype) for dtype in dtypes[1:]}
        samplers = [functools.partial(_step_time, each, prompt, count) for each in models.values()]
        times = timing.medians(samplers, setup.device, setup.seconds)
        for ((weights, dtype), model), microseconds in zip(models.items(), times, strict=True):
            yield SpeedRow(
                format=str(weights or _name(dtype)),
                activations=str(
                    setup.activations if weights and setup.activations else _name(dtype)
                ),
                mode="generate",
                model_bytes=model_bytes(model),
                microseconds=microseconds,
                plain_microseconds=min(times[: len(dtypes)]),
            )

    return [BenchJob("generate", len(dtypes) * (1 + len(setup.formats)), run)]


def model_bytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _score(model: Any, windows: Sequence[Tensor]) -> tuple[int, float]:
    return model_bytes(model), score(model, windows).perplexity


class _Clock:
    """A streamer, to which `generate` hands the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _step_time(model: Any, prompt: Tensor, count: int) -> float:
    """Microseconds for each token after the first, which waits for the prompt."""
    clock = _Clock()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=count + 1,
        max_new_tokens=count + 1,
        do_sample=False,
        streamer=clock,
    )
    return (clock.times[-1] - clock.times[1]) * 1e6 / count
