"""Lays out the shared memory of wgmma.cu. This is the only place that does.

    | codes | tokens | scales | accumulators | (spare) | tables | tasks | barriers |

The kernel gets the result as `SharedLayout`, and wgmma_shared_memory.cuh checks at compile time
that what it stores fits.
"""

from dataclasses import dataclass

from narrowgemm.hardware.architectures import architecture

_HOPPER = architecture("sm_90")
ROW_BYTES = 128  # of codes and of tokens: the width of TMA's swizzle
_MAX_STAGES = 12

# The tables, tasks and barriers lie at the end, the last two in a room of this size.
_CONTROL_BYTES = 864
_TABLE_BYTES = 8
_TASK_STAGES, _TASK_BYTES = 4, 44
_STAGE_BARRIER_BYTES = 24


@dataclass(frozen=True)
class Region:
    """`count` items, `stride` bytes apart, from byte `offset` on."""

    offset: int
    count: int
    stride: int

    @property
    def end(self) -> int:
        return self.offset + self.count * self.stride


@dataclass(frozen=True)
class SharedLayout:
    """As in config.cuh."""

    codes: Region
    tokens: Region
    scales: Region
    accumulators: Region
    tables: Region
    tasks: Region
    barriers: Region
    bytes: int


@dataclass(frozen=True, kw_only=True)
class SharedNeeds:
    """What one block has to store. Fields without a comment are as in config.cuh."""

    block_m: int
    block_n: int
    blocks_per_sm: int
    consumers: int
    epilogue_m: int
    steps_per_token_stage: int
    steps_per_k_block: int
    row_scales: int  # bytes of block scales for one row of weights and one K block
    skewed_scales: bool  # whether such a row is unaligned, and so is copied with a word more
    tables: int  # of fp4_to_e4m3.cuh
    splits_k: bool  # if so, the accumulators overwrite the stages
    joint_pipeline: bool  # whether weights and tokens must have equally many stages

    def layout(self) -> SharedLayout:
        weight_stages, token_stages = self._stage_counts()
        codes = Region(0, weight_stages, self.block_n * ROW_BYTES)
        tokens = Region(codes.end, token_stages, self._token_stage_bytes)
        scale_pitch = self.row_scales + (4 if self.skewed_scales else 0)
        scales = Region(tokens.end, weight_stages, self.block_n * scale_pitch)
        buffers_offset = 0 if self.splits_k else scales.end
        accumulators = Region(buffers_offset, self.consumers, self._buffer_bytes)

        stages = weight_stages * self._weight_stage_bytes + token_stages * self._token_stage_bytes
        buffers = self.consumers * self._buffer_bytes
        total = (max(stages, buffers) if self.splits_k else stages + buffers) + self._tail_bytes
        all_stages = weight_stages + token_stages + _TASK_STAGES
        barriers = _ending_at(total, all_stages, _STAGE_BARRIER_BYTES)
        tasks = _ending_at(barriers.offset, _TASK_STAGES, _TASK_BYTES)
        return SharedLayout(
            codes=codes,
            tokens=tokens,
            scales=scales,
            accumulators=accumulators,
            tables=_ending_at(tasks.offset, self.tables, _TABLE_BYTES),
            tasks=tasks,
            barriers=barriers,
            bytes=total,
        )

    @property
    def _tail_bytes(self) -> int:
        return self.tables * _TABLE_BYTES + _CONTROL_BYTES

    @property
    def _weight_stage_bytes(self) -> int:
        """This always allows for skewed scales, so that alignment changes no size of a launch."""
        return self.block_n * (ROW_BYTES + (self.row_scales + 4 if self.row_scales else 0))

    @property
    def _token_stage_bytes(self) -> int:
        return self.steps_per_token_stage * self.block_m * ROW_BYTES

    @property
    def _buffer_bytes(self) -> int:
        """One consumer's rows of fp32, each padded against bank conflicts."""
        return self.epilogue_m * (self.block_n + 8) * 4

    def _stage_counts(self) -> tuple[int, int]:
        """As many weight and token stages as fit, such that both reach about as far along K."""
        share = _HOPPER.shared_kib_per_sm * 1024 // self.blocks_per_sm
        room = share - _HOPPER.reserved_shared_kib * 1024 - self._tail_bytes
        room -= 0 if self.splits_k else self.consumers * self._buffer_bytes
        weights, tokens = self._weight_stage_bytes, self._token_stage_bytes
        token_stages_per_k_block = self.steps_per_k_block // self.steps_per_token_stage
        k_blocks = min(_MAX_STAGES, max(2, room // (weights + token_stages_per_k_block * tokens)))
        if self.joint_pipeline:
            return k_blocks, k_blocks
        # What is left goes first to one more stage of tokens, and then to weights.
        token_stages = min(
            _MAX_STAGES,
            k_blocks * token_stages_per_k_block + 1,
            (room - k_blocks * weights) // tokens,
        )
        return min(_MAX_STAGES, (room - token_stages * tokens) // weights), token_stages


def _ending_at(end: int, count: int, stride: int) -> Region:
    return Region(end - count * stride, count, stride)
