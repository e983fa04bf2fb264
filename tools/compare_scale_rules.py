"""Prints each scale rule's KL divergence from the float model, on text that the model writes.

    python tools/compare_scale_rules.py MODEL WINDOWS [FORMAT[:RULE] ...]

`MODEL_RULES`, in formats/rules.py, is chosen from these figures.
"""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm.evaluation.scores import logits_of, score
from narrowgemm.formats.format import NAMED_FORMATS
from narrowgemm.formats.rules import rules_for

WINDOW = 256


def sampled_windows(model: Any, count: int) -> list[Tensor]:
    """Each starts from one random token, and goes on at temperature 1."""
    torch.manual_seed(0)
    starts = torch.randint(model.config.vocab_size, (count, 1))
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    lengths = {"min_length": WINDOW, "max_length": WINDOW}
    mask = torch.ones_like(starts)
    return list(model.generate(starts, attention_mask=mask, **sampling, **lengths))


def cases(words: list[str]) -> Iterator[tuple[str, str]]:
    for word in words or NAMED_FORMATS:
        format, _, rule = word.partition(":")
        yield from (
            (format, each) for each in ([rule] if rule else rules_for(NAMED_FORMATS[format]))
        )


def main(name: str, count: str, *words: str) -> None:
    plain = ng.from_pretrained(name, torch.float32)
    windows = sampled_windows(plain, int(count))
    references = {id(window): logits_of(plain, window) for window in windows}
    for format, rule in cases(list(words)):
        model = copy.deepcopy(plain)
        ng.quantize_model(model, format, scale_rule=rule)
        ng.dequantize_model(model)  # for many tokens, torch's own product is the fastest on a CPU
        kl = score(model, windows, lambda window: references[id(window)]).kl
        print(f"{name} {format} {rule} {kl:.5f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
