"""The layers and token counts that a seed draws for `narrowgemm bench --suite experts`.

As in serving_set.py, changing a table here changes every draw.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

from narrowgemm.bench.serving_set import log_uniform_counts

LAYERS_DRAWN = 4
# Each is about 5.3 times the last, so together the counts are log-uniform from 1 to 4,096.
TOKEN_EDGES = (1, 6, 28, 147, 776, 4097)


class ExpertShape(NamedTuple):
    """A gated mixture of experts, or one GPU's share of it under tensor parallelism."""

    name: str
    experts: int
    hidden: int
    inner: int
    top_k: int

    def shards(self, *counts: int) -> list["ExpertShape"]:
        return [
            self._replace(name=self.name + f" 1/{ways}" * (ways > 1), inner=self.inner // ways)
            for ways in counts
        ]


# None has over 1.7e9 weights, so that 16 GB hold its packed, plain and dequantised forms.
LAYERS = (
    *ExpertShape("OLMoE 7B", 64, 2048, 1024, 8).shards(1),
    *ExpertShape("DeepSeek-V2-Lite", 64, 2048, 1408, 6).shards(1),
    *ExpertShape("gpt-oss 20B", 32, 2880, 2880, 4).shards(1),
    *ExpertShape("Qwen3 30B", 128, 2048, 768, 8).shards(1, 2),
    *ExpertShape("Phi-3.5 MoE", 16, 4096, 6400, 2).shards(1, 2),
    *ExpertShape("Mixtral 8x7B", 8, 4096, 14336, 2).shards(1, 2, 4),
    *ExpertShape("Qwen3-Next 80B", 512, 2048, 512, 10).shards(1, 2),
    *ExpertShape("Llama 4 Scout", 16, 5120, 8192, 1).shards(2, 4),
    *ExpertShape("Mixtral 8x22B", 8, 6144, 16384, 2).shards(4, 8),
    *ExpertShape("MiniMax-M2", 256, 3072, 1536, 8).shards(4),
    *ExpertShape("Qwen3 235B", 128, 4096, 1536, 8).shards(2, 4),
    *ExpertShape("GLM-4.5", 160, 5120, 1536, 8).shards(4),
    *ExpertShape("DeepSeek-V3", 256, 7168, 2048, 8).shards(8),
)


class DrawnExperts(NamedTuple):
    shape: ExpertShape
    tokens: Sequence[int]


def draw(seed: int, among: Sequence[ExpertShape] = LAYERS) -> list[DrawnExperts]:
    """Four different layers, each with five token counts."""
    uniform = random.Random(seed).random
    left, drawn = list(among), []
    for _ in range(min(LAYERS_DRAWN, len(left))):
        shape = left.pop(int(uniform() * len(left)))
        drawn.append(DrawnExperts(shape, log_uniform_counts(uniform, TOKEN_EDGES)))
    return drawn
