"""Published rates of one well-known card of each NVIDIA architecture, for the cost models."""

from typing import NamedTuple


class Card(NamedTuple):
    """Other cards of its architecture are taken to be as fast for each SM that they have."""

    name: str
    sms: int
    gigahertz: float
    gigabytes_per_second: float  # of its memory
    teraflops: float  # dense, in bf16 with fp32 accumulators; FP8 is twice as fast

    def with_sms(self, sms: int) -> "Card":
        share = sms / self.sms
        return self._replace(
            sms=sms,
            gigabytes_per_second=self.gigabytes_per_second * share,
            teraflops=self.teraflops * share,
        )

    @property
    def flops_per_nanosecond(self) -> float:
        """What a tuned product sustains."""
        return 0.9 * 1000 * self.teraflops

    @property
    def bytes_per_nanosecond(self) -> float:
        """What a tuned kernel sustains."""
        return 0.88 * self.gigabytes_per_second


A100 = Card("A100 SXM 80GB", 108, 1.41, 2039, 312)
RTX_3090 = Card("RTX 3090", 82, 1.70, 936, 71)
ORIN = Card("Jetson AGX Orin", 16, 1.30, 205, 43)
RTX_4090 = Card("RTX 4090", 128, 2.52, 1008, 165)
H100 = Card("H100 SXM", 132, 1.83, 3350, 989)
B200 = Card("B200", 148, 1.86, 8000, 2250)
THOR = Card("Jetson AGX Thor", 20, 1.57, 273, 258)
RTX_5090 = Card("RTX 5090", 170, 2.41, 1792, 210)
DGX_SPARK = Card("DGX Spark", 48, 2.50, 273, 125)
