"""The host's side of wgmma_stream_k.cuh, which explains the terms."""

import struct
from typing import NamedTuple

from narrowgemm.formats.elements import ceil_div

_FLAG_BYTES = 128


class Help(NamedTuple):
    """What a tile chooser decides: how each tile of the last wave is shared."""

    helpers: int
    k_blocks: int  # that each of them takes


class LastWave(NamedTuple):
    """Counts clusters, which are single blocks unless they multicast."""

    full_waves: int  # before it
    tiles: int
    spare: int  # clusters without a tile

    @staticmethod
    def of(tiles: int, clusters: int) -> "LastWave":
        full_waves, left = divmod(tiles, clusters)
        return LastWave(full_waves, left, clusters - left)

    def turns(self, helpers: int) -> int:
        """The most tiles that one helper takes a share of."""
        return ceil_div(self.tiles * helpers, self.spare)


def slot_bytes(block_m: int, block_n: int) -> int:
    return _FLAG_BYTES + 4 * block_m * block_n


def pack(wave: LastWave, help: Help) -> bytes:
    """The fields of `StreamK` that follow the address of the slots."""
    return struct.pack("<4i", wave.full_waves, wave.tiles, *help)


UNUSED = bytes(8) + pack(LastWave(0, 0, 0), Help(0, 0))
