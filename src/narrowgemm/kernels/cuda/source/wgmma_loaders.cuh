// The roles of the wgmma kernel's loader warpgroup. Each runs ahead of the math, across tiles.
#pragma once
#include "wgmma_pipeline.cuh"

// A tensor map has one matrix where all groups share it.
DEVICE int map_matrix(const View& view, const Work& work) {
  return view.matrix_stride ? work.group : 0;
}

constexpr int CODE_BOX = GATING == Gating::halves ? CHANNELS / 2 : CHANNELS;

// Scales go by cp.async, since few checkpoints' rows have the 16-byte stride that a box needs.
// Past K they are zeros, where a stray byte might be NaN.
DEVICE void copy_scales(u32 to, const u8* const (&rows)[CHANNELS / 32], int stage, int columns) {
  constexpr int WIDEST = SCALE_ALIGNMENT < STAGE_SCALES ? SCALE_ALIGNMENT : STAGE_SCALES;
  constexpr int UNIT = SKEWED || B.swizzled || WIDEST < 4 ? 4 : WIDEST;
  // Unrolled, this outgrows a loader's registers.
  FOR_ROLLED (int offset = 0; offset < SCALE_PITCH; offset += UNIT)
    FOR_UNROLLED (int i = 0; i < CHANNELS / 32; ++i) {
      const int skew = skew_of(rows[i]), column = stage * STAGE_SCALES + offset;
      const int valid = max(0, min(UNIT, columns + skew - column));
      copy_async<UNIT>(to + 32 * i * SCALE_PITCH + offset,
                       rows[i] - skew + (valid ? scale_column(B.swizzled, column) : 0), valid);
    }
}

// Memory serves all requests at once, so a full ring's worth would hold up the first stage, and the
// math could not make up for its late start. Until that stage is in, only these few are asked for.
constexpr int FIRST_BYTES = 32 * 1024 / RESIDENT;
constexpr int FIRST_STAGES =
    FIRST_BYTES < WEIGHT_STAGES * CODE_BYTES ? ceil_div(FIRST_BYTES, CODE_BYTES) : WEIGHT_STAGES;

// L2 is coherent, so this is safe even while the kernel before still writes the weights.
DEVICE void prefetch_weights(const Launch& launch, const Task& task) {
  const Arguments& args = launch.args;
  const int lane = threadIdx.x % 32;
  FOR_ROLLED (int channel = lane; channel < FOLDS_SCALES * CHANNELS; channel += 32)
    prefetch_line(scale_source(args, task.work, channel) +
                  scale_column(B.swizzled, task.first * STAGE_SCALES));
  if (is_elected())
    FOR_ROLLED (int stage = task.first; stage < min(task.first + FIRST_STAGES, task.last); ++stage)
      FOR_UNROLLED (int channel = 0; channel < CHANNELS; channel += CODE_BOX)
        prefetch_box(launch.codes, stage * 128, weight_row(args, task.work, channel),
                     map_matrix(args.b.data, task.work));
}

DEVICE void load_weights(const Launch& launch) {
  const Arguments& args = launch.args;
  const int lane = threadIdx.x % 32;
  // Finding a group's tile reads sizes that the kernel before may still be writing.
  bool has_waited = LAYOUT != Layout::dense;
  if (has_waited) wait_for_previous_kernel();
  WeightRing ring;
  int asked = 0;
  post_each_task(args, [&](const Task& task) {
    const Work& work = task.work;
    if (!has_waited) {
      prefetch_weights(launch, task);
      wait_for_previous_kernel();
      has_waited = true;
    }
    const u8* scale_rows[CHANNELS / 32];
    FOR_UNROLLED (int i = 0; i < CHANNELS / 32; ++i)
      scale_rows[i] = scale_source(args, work, 32 * i + lane);
    FOR_ROLLED (int stage = task.first; stage < task.last; ++stage, ring.advance()) {
      if (FIRST_STAGES < WEIGHT_STAGES && asked++ == FIRST_STAGES) wait(WeightRing().full(), 0);
      ring.wait_until_empty();
      if (is_elected()) {
        arrive_expecting(ring.full(), CODE_BYTES);
        FOR_UNROLLED (int channel = 0; channel < CHANNELS; channel += CODE_BOX)
          copy_box(shared_address(ring.stage * CODE_BYTES + channel * 128), launch.codes,
                   stage * 128, weight_row(args, work, channel), map_matrix(args.b.data, work),
                   ring.full());
      }
      if constexpr (FOLDS_SCALES) {
        copy_scales(shared_address(SCALES_AT + ring.stage * SCALE_BYTES + lane * SCALE_PITCH),
                    scale_rows, stage, args.k / BLOCK);
        arrive_after_copies(ring.full());
      }
      __syncwarp();
    }
  });
  wait_for_copies();
}

// Under multicast, the blocks take turns with the boxes, and each box goes to all of them.
DEVICE void load_tokens(const Launch& launch) {
  const Arguments& args = launch.args;
  TokenRing ring;
  for_each_task([&](const Task task, TaskRing) {
    const Work& work = task.work;
    const int columns = ceil_div(task.width, TOKEN_BOX) * TOKEN_BOX;
    FOR_ROLLED (int k = task.first * STAGE_K; k < task.last * STAGE_K;
                k += TOKEN_STEPS * STEP_K, ring.advance()) {
      ring.wait_until_empty();
      if (is_elected()) {
        arrive_expecting(ring.full(), TOKEN_STEPS * columns * 128);
        FOR_ROLLED (int column = MULTICAST > 1 ? cluster_rank() * TOKEN_BOX : 0; column < columns;
                    column += TOKEN_BOX * MULTICAST)
          FOR_UNROLLED (int step = 0; step < TOKEN_STEPS; ++step) {
            const u32 to = shared_address(TOKENS_AT + ring.stage * TOKEN_BYTES + step * STEP_BYTES +
                                          column * 128);
            const int row = work.token * PLANES + column, matrix = map_matrix(args.tokens, work);
            if constexpr (MULTICAST > 1)
              multicast_box(to, launch.tokens, k + step * STEP_K, row, matrix, ring.full(),
                            (1 << MULTICAST) - 1);
            else copy_box(to, launch.tokens, k + step * STEP_K, row, matrix, ring.full());
          }
      }
      __syncwarp();
    }
  });
}

// Gathered rows form no box. Eight lanes look up eight rows, four apart, and copy each together.
DEVICE void gather_tokens(const Arguments& args, int thread) {
  constexpr int LOOKUPS = ceil_div(COLUMNS, GATHER_THREADS);
  const int lane = thread % 32, chunk = lane % 8;
  const int depth = ROUTE == Route::rebased ? ceil_div(args.k, STEP_K) * STEP_K : args.k;
  TokenRing ring;
  for_each_task([&](const Task task, TaskRing) {
    const Work& work = task.work;
    if (!work.live) return;
    u32 rows[LOOKUPS];
    FOR_UNROLLED (int i = 0; i < LOOKUPS; ++i)
      rows[i] = column_row(args, work, i * GATHER_THREADS + thread - lane + 4 * chunk + lane / 8);
    FOR_ROLLED (int k = task.first * STAGE_K; k < task.last * STAGE_K;
                k += TOKEN_STEPS * STEP_K, ring.advance()) {
      ring.wait_until_empty();
      const int own_column = thread - lane + lane / 8, at = k + chunk * 16 / TOKEN_ITEM;
      const u32 to = shared_address(TOKENS_AT + ring.stage * TOKEN_BYTES + own_column * 128 +
                                    (chunk ^ lane / 8) * 16);
      FOR_UNROLLED (int i = 0; i < LOOKUPS; ++i)
        FOR_UNROLLED (int four = 0; four < 32; four += 4) {
          if (four % GRAIN == 0 && i * GATHER_THREADS + thread - lane + four >= task.width) break;
          const u8* const row =
              args.tokens.base +
              u64(__shfl_sync(WHOLE_WARP, rows[i], four / 4, 8)) * u32(args.tokens.row_stride);
          FOR_UNROLLED (int step = 0; step < TOKEN_STEPS; ++step) {
            const bool inside = at + step * STEP_K < depth;
            copy_async<16>(
                (to ^ four % 8 * 16) + (i * GATHER_THREADS + four) * 128 + step * STEP_BYTES,
                row + (inside ? u32(TOKEN_ITEM * (at + step * STEP_K)) : 0), inside ? 16 : 0);
          }
        }
      arrive_after_copies(ring.full());
    }
  });
  wait_for_copies();
}

// Reorders a stage along K, in place, so that a math thread can decode 64 adjacent weights as they
// come. Pair p of a chunk of step q becomes word q of that chunk of step p: a 4 x 4 transpose.
// A thread loads CHUNKS of them before it stores any, since only two warps hide the latency.
template <int CHUNKS>
DEVICE void permute_chunks(uint4* first) {
  constexpr int STEP = STEP_BYTES / sizeof(uint4);
  uint4 loaded[CHUNKS][4];
  FOR_UNROLLED (int i = 0; i < CHUNKS; ++i)
    FOR_UNROLLED (int q = 0; q < 4; ++q) loaded[i][q] = first[i * PERMUTE_THREADS + q * STEP];
  FOR_UNROLLED (int i = 0; i < CHUNKS; ++i) {
    uint4 v[4];
    FOR_UNROLLED (int q = 0; q < 4; ++q) v[q] = pair_like_weights(loaded[i][q]);
    FOR_UNROLLED (int p = 0; p < 4; ++p)
      first[i * PERMUTE_THREADS + p * STEP] = {(&v[0].x)[p], (&v[1].x)[p], (&v[2].x)[p],
                                               (&v[3].x)[p]};
  }
}

DEVICE void permute_tokens(int thread) {
  // A loader that gave registers away has room for one.
  constexpr int CHUNKS = GRAIN >= 16 && !LOADER_REGISTERS ? 2 : 1;
  TokenRing ring;
  for_each_task([&](const Task task, TaskRing) {
    FOR_ROLLED (int stage = task.first; stage < task.last; ++stage, ring.advance()) {
      wait(ring.full(), ring.phase);
      FOR_ROLLED (int chunk = thread; chunk < task.width * 8; chunk += CHUNKS * PERMUTE_THREADS)
        permute_chunks<CHUNKS>((uint4*)(shared + TOKENS_AT + ring.stage * TOKEN_BYTES) + chunk);
      fence_for_async_reads();
      arrive(ring.done());
    }
  });
}
