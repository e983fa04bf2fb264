"""Token-by-token generation with a random model shaped like Llama 8B, each step one CUDA graph."""

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from narrowgemm.bench import timing
from narrowgemm.bench.language import model_bytes
from narrowgemm.bench.rows import SpeedRow
from narrowgemm.bench.setup import BenchJob, Setup
from narrowgemm.errors import WrongResultError
from narrowgemm.nn.packing import quantize_model
from narrowgemm.passes.relative_error import RelativeError

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
# On a CPU the suite only shows that it runs, so a tiny model will do.
_SMALL = LLAMA_8B | {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512}
_PROMPT_TOKENS, _STEPS = 128, 32
# Compiling changes where bf16 is rounded. A stale buffer or position is off by about 1.
_MOST_DRIFT = 0.2
# Quantised inputs turn those roundings into noise of their own size, which 32 random layers raise
# to 0.5 in NVFP4. Unrelated logits are off by 1.4.
_MOST_DRIFT_OF_QUANTIZED_INPUTS = 1.0


class Decoder:
    """Greedy generation on a static cache. A step uses fixed addresses, as a graph needs."""

    def __init__(self, model: Any, prompt: Tensor, steps: int) -> None:
        from transformers import StaticCache

        self.model, self.prompt, self.steps = model, prompt, steps
        length = prompt.shape[1] + steps
        self.cache = StaticCache(config=model.config, max_cache_len=length)
        self.slots = torch.arange(length, device=prompt.device)
        self.token, self.position = prompt[:, :1].clone(), prompt.new_zeros(1, 1)
        self.logits = torch.zeros(model.config.vocab_size, device=prompt.device)
        self.forward: Callable[[Tensor, Tensor], Tensor] = self._forward

    @torch.no_grad()
    def start(self) -> None:
        """Fills the cache with all of the prompt but its last token, which the first step takes."""
        count = self.prompt.shape[1] - 1
        self.cache.reset()
        self._forward(self.prompt[:, :count], self.slots[None, :count])
        self.token.copy_(self.prompt[:, count:])
        self.position.fill_(count)

    @torch.no_grad()
    def step(self) -> None:
        self.logits.copy_(self.forward(self.token, self.position))
        self.token.copy_(self.logits.argmax())
        self.position.add_(1)

    def _forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        mask = (self.slots <= positions[..., None])[:, None]
        return self.model(tokens, mask, positions, self.cache, logits_to_keep=1).logits[0, -1]


def jobs(setup: Setup, quick: bool) -> list[BenchJob]:
    on_gpu = setup.device.type == "cuda"
    sizes = LLAMA_8B if on_gpu else _SMALL
    sizes = sizes | {"num_hidden_layers": 2} if quick or not on_gpu else sizes
    modes = ["graph", "compiled graph"][: 1 if quick else 2] if on_gpu else ["eager"]

    def run() -> Iterator[SpeedRow]:
        plain = _random_llama(sizes, setup)
        models = {str(setup.dtype).removeprefix("torch."): plain}
        for format in setup.formats:
            models[str(format)] = copy.deepcopy(plain)
            quantize_model(models[str(format)], format, setup.activations)
        prompt = torch.randint(sizes["vocab_size"], (1, _PROMPT_TOKENS), device=setup.device)
        steps = _STEPS // 8 if quick else _STEPS
        for mode in modes:
            samplers = [_sampler(Decoder(each, prompt, steps), mode) for each in models.values()]
            times = timing.medians(samplers, setup.device, setup.seconds)
            for (name, model), microseconds in zip(models.items(), times, strict=True):
                yield SpeedRow(
                    format=name,
                    activations=name if model is plain else setup.activations_name,
                    mode=mode,
                    model_bytes=model_bytes(model),
                    microseconds=microseconds,
                    plain_microseconds=times[0],
                )

    return [BenchJob("decode", len(modes) * (1 + len(setup.formats)), run)]


def _random_llama(sizes: dict[str, int], setup: Setup) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    with setup.device:
        return AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=setup.dtype).eval()  # type: ignore[arg-type]


def _sampler(decoder: Decoder, mode: str) -> timing.Sampler:
    device = decoder.prompt.device
    decoder.start()
    decoder.step()
    if mode == "compiled graph":
        decoder.forward = torch.compile(decoder.forward, fullgraph=True, dynamic=False)
        noisy = any(getattr(each, "activations", None) for each in decoder.model.modules())
        allowed = _MOST_DRIFT_OF_QUANTIZED_INPUTS if noisy else _MOST_DRIFT
        _check_first_step(decoder, decoder.step, decoder.logits.clone(), allowed, "compiled")
    expected = decoder.logits.clone()
    step = decoder.step if mode == "eager" else _captured(decoder)
    _check_first_step(decoder, step, expected, _MOST_DRIFT, mode)

    def sample() -> float:
        decoder.start()
        timing.synchronize(device)
        start = time.perf_counter()
        for _ in range(decoder.steps):
            step()
        timing.synchronize(device)
        return (time.perf_counter() - start) * 1e6 / decoder.steps

    return sample


def _check_first_step(
    decoder: Decoder, step: Callable[[], None], expected: Tensor, allowed: float, mode: str
) -> None:
    decoder.start()
    step()
    drift = RelativeError()
    drift.add(decoder.logits, expected)
    if not (decoder.logits.isfinite().all() and drift.value <= allowed):
        raise WrongResultError(f"{mode}: a step's logits are off by {drift.value:.2g}")


def _captured(decoder: Decoder) -> Callable[[], None]:
    decoder.step()  # nothing may compile or load during the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decoder.step()
    return graph.replay
