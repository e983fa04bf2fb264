"""The layers and token counts that a seed draws for `narrowgemm bench --suite serving`.

Figures are quoted with their seed, so a seed must always draw the same cells. Python promises that
only for `Random.random`, so nothing else is used. Changing a table here changes every draw.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

LAYERS_DRAWN = 5
# A layer gets one token count from each of these up to, but not including, the next.
TOKEN_EDGES = (2, 17, 65, 129, 257, 513, 1025, 4096)
# What every peer takes, so that no cell is missing from a comparison.
_N_MULTIPLE, _K_MULTIPLE = 256, 128


class Projection(NamedTuple):
    """A layer's weight, [N, K]."""

    name: str
    n: int
    k: int


class ServedModel(NamedTuple):
    """A transformer's sizes, and the numbers of GPUs over which it is usually sharded."""

    name: str
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    shards: tuple[int, ...]

    def projections(self) -> Iterator[Projection]:
        """Under tensor parallelism. A GPU has at least one key and value head."""
        for ways in self.shards:
            queries = self.heads // ways * self.head_size
            keys = max(1, self.kv_heads // ways) * self.head_size
            inner, share = self.intermediate // ways, f" 1/{ways}" if ways > 1 else ""
            yield Projection(f"{self.name} qkv{share}", queries + 2 * keys, self.hidden)
            yield Projection(f"{self.name} output{share}", self.hidden, queries)
            yield Projection(f"{self.name} gate-up{share}", 2 * inner, self.hidden)
            yield Projection(f"{self.name} down{share}", self.hidden, inner)


MODELS = (
    ServedModel("SmolLM3 3B", 2048, 11008, 16, 4, 128, shards=(1,)),
    ServedModel("Gemma 2 2B", 2304, 9216, 8, 4, 256, shards=(1,)),
    ServedModel("Phi-3 mini", 3072, 8192, 32, 32, 96, shards=(1,)),
    ServedModel("Llama 2 7B", 4096, 11008, 32, 32, 128, shards=(1, 2)),
    ServedModel("Mistral 7B", 4096, 14336, 32, 8, 128, shards=(1, 2)),
    ServedModel("Qwen2.5 7B", 3584, 18944, 28, 4, 128, shards=(1, 2)),
    ServedModel("Mistral Small 24B", 5120, 32768, 32, 8, 128, shards=(1, 2, 4)),
    ServedModel("Gemma 3 27B", 5376, 21504, 32, 16, 128, shards=(1, 2, 4)),
    ServedModel("Qwen3 32B", 5120, 25600, 64, 8, 128, shards=(1, 2, 4, 8)),
    ServedModel("Command R 35B", 8192, 22528, 64, 64, 128, shards=(2, 4, 8)),
    ServedModel("Llama 3 70B", 8192, 28672, 64, 8, 128, shards=(2, 4, 8)),
)


class DrawnLayer(NamedTuple):
    projection: Projection
    tokens: Sequence[int]


def projections() -> list[Projection]:
    """Each distinct shape once, under the name of the first model that has it."""
    by_shape: dict[tuple[int, int], Projection] = {}
    for model in MODELS:
        for each in model.projections():
            if each.n % _N_MULTIPLE == 0 and each.k % _K_MULTIPLE == 0:
                by_shape.setdefault((each.n, each.k), each)
    return list(by_shape.values())


def draw(seed: int, among: Sequence[Projection] | None = None) -> list[DrawnLayer]:
    """Five different layers, each with seven log-uniform token counts."""
    uniform = random.Random(seed).random
    left, drawn = list(among or projections()), []
    for _ in range(min(LAYERS_DRAWN, len(left))):
        projection = left.pop(int(uniform() * len(left)))
        drawn.append(DrawnLayer(projection, log_uniform_counts(uniform, TOKEN_EDGES)))
    return drawn


def log_uniform_counts(uniform: Callable[[], float], edges: Sequence[int]) -> list[int]:
    """One from each edge up to, but not including, the next."""
    return [int(low * (high / low) ** uniform()) for low, high in itertools.pairwise(edges)]
