"""What each suite reports. The fields are the keys of the JSON."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class PeerResult:
    """`status` is timed, wrong, failed, refused or missing. `modes` has the time of each."""

    status: str
    note: str = ""
    microseconds: float | None = None
    product_error: float | None = None
    mode: str | None = None
    modes: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Measurement:
    format: str
    n: int
    k: int
    microseconds: float
    plain_microseconds: float

    @property
    def speedup(self) -> float:
        return self.plain_microseconds / self.microseconds


@dataclass(frozen=True, kw_only=True)
class ProductRow(Measurement):
    """Errors are norm-wise: of the packed weights against the originals, and of the product against
    float64 on the packed ones. `experts` is None for a dense product. Where the product is
    batch-invariant, `default_microseconds` is the time of the one that is not."""

    name: str
    activations: str
    experts: int | None
    m: int
    kernel: str
    bits_per_weight: float
    quantization_error: float
    product_error: float
    limit_microseconds: float | None = None
    default_microseconds: float | None = None
    peers: dict[str, PeerResult] = field(default_factory=dict)

    @property
    def shape(self) -> str:
        return "x".join(str(size) for size in (self.experts, self.m, self.n, self.k) if size)

    @property
    def share_of_limit(self) -> float | None:
        return self.limit_microseconds and self.limit_microseconds / self.microseconds

    @property
    def speedup_over_default(self) -> float | None:
        return self.default_microseconds and self.default_microseconds / self.microseconds

    def speedup_over(self, peer: str) -> float | None:
        theirs = self.peers[peer].microseconds
        return theirs and theirs / self.microseconds


@dataclass(frozen=True, kw_only=True)
class QuantizeRow(Measurement):
    """The plain time is that of a copy which moves as many bytes."""

    bytes_moved: int
    limit_microseconds: float

    @property
    def share_of_limit(self) -> float:
        return self.limit_microseconds / self.microseconds


@dataclass(frozen=True, kw_only=True)
class HostRow(Measurement):
    """The microseconds are the host's, for an eager call. `warm_up` covers 1 to `m` tokens."""

    activations: str
    m: int
    kernel: str
    first_call_seconds: float
    cached_call_seconds: float
    warm_up_seconds: float | None = None
    cached_warm_up_seconds: float | None = None


@dataclass(frozen=True)
class PerplexityRow:
    """The float model has its dtype for a format, and no rule."""

    format: str
    scale_rule: str | None
    activations: str | None
    model_bytes: int
    perplexity: float


@dataclass(frozen=True, kw_only=True)
class SpeedRow:
    """A whole model's time for one token. The plain time is that of the fastest float model."""

    format: str
    activations: str
    mode: str
    model_bytes: int
    microseconds: float
    plain_microseconds: float

    @property
    def speedup(self) -> float:
        return self.plain_microseconds / self.microseconds


Row = Measurement | PerplexityRow | SpeedRow
