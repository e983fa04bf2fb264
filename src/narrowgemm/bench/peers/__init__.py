"""Other libraries' kernels, to time beside ours. Each is imported only when it is asked for."""

from collections.abc import Sequence

import torch

from narrowgemm.bench.peers.base import Peer
from narrowgemm.bench.peers.deepgemm import DeepGemm
from narrowgemm.bench.peers.humming import Humming, HummingFp8
from narrowgemm.diagnostics.specs import Kind
from narrowgemm.formats.format import Format

_DEVICE_TYPE = "cuda"


def peers_for(
    device: torch.device,
    tokens: Kind,
    formats: Sequence[Format],
    out_dtype: torch.dtype,
    precision: str,
) -> list[Peer]:
    """Those that multiply such tokens by any of `formats`, whether installed or not."""
    if device.type != _DEVICE_TYPE:
        raise ValueError(f"--peers needs an NVIDIA GPU, and the device is {device}")
    known: tuple[Peer, ...] = (Humming(), HummingFp8(), DeepGemm())
    rounds_tokens = precision == "fp8" and isinstance(tokens, torch.dtype)
    peers = [
        peer
        for peer in known
        if (peer.tokens, peer.rounds_tokens) == (tokens, rounds_tokens)
        and out_dtype == torch.bfloat16
        and {*peer.formats} & {*formats}
    ]
    if not peers:
        offers = "; ".join(f"{peer.name} takes {peer.offer}" for peer in known)
        raise ValueError(f"--peers finds none for these formats, with a bf16 result: {offers}")
    return peers
