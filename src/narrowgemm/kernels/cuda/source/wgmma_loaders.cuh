// The roles of the wgmma kernel's loader warpgroup. Each runs ahead of the math, across tiles.
#pragma once
#include "permute.cuh"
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

// Copies a token stage of the rows [first, first + ROWS) among a warp's 32. Lane i holds the number
// of row i % 8 * 4 + i / 8. All are fetched first, or each copy would wait for its own.
template <int ROWS>
DEVICE void gather_rows(const Arguments& args, u32 to, u32 held_row, int first, int k) {
  const int depth = ROUTE == Route::rebased ? ceil_div(args.k, STEP_K) * STEP_K : args.k;
  u32 rows[ROWS / 4];
  FOR_UNROLLED (int i = 0; i < ROWS / 4; ++i)
    rows[i] = __shfl_sync(WHOLE_WARP, held_row, first / 4 + i, 8);
  FOR_UNROLLED (int step = 0; step < TOKEN_STEPS; ++step) {
    const bool inside = k + step * STEP_K < depth;
    const u8* const from = args.tokens.base + (inside ? u32(TOKEN_ITEM * (k + step * STEP_K)) : 0);
    FOR_UNROLLED (int i = 0; i < ROWS / 4; ++i)
      copy_async<16>((to ^ i % 2 * 64) + (first + 4 * i) * 128 + step * STEP_BYTES,
                     from + u64(rows[i]) * u32(args.tokens.row_stride), inside ? 16 : 0);
  }
}

// Gathered rows form no box, so eight lanes copy each. The warps take 32 rows in turn.
DEVICE void gather_tokens(const Arguments& args, int thread) {
  constexpr int LOOKUPS = ceil_div(COLUMNS, GATHER_THREADS);
  constexpr int ROWS = TOKEN_BOX < 32 ? TOKEN_BOX : 32;
  const int lane = thread % 32, chunk = lane % 8, top = uniform(thread - lane);
  TokenRing ring;
  for_each_task([&](const Task task, TaskRing) {
    const Work& work = task.work;
    if (!work.live) return;
    const int columns = uniform(work.live * PLANES) - top;
    u32 rows[LOOKUPS];
    FOR_UNROLLED (int i = 0; i < LOOKUPS; ++i)
      rows[i] = column_row(args, work, i * GATHER_THREADS + top + 4 * chunk + lane / 8);
    FOR_ROLLED (int k = task.first * STAGE_K; k < task.last * STAGE_K;
                k += TOKEN_STEPS * STEP_K, ring.advance()) {
      ring.wait_until_empty();
      const u32 to = shared_address(TOKENS_AT + ring.stage * TOKEN_BYTES + (top + lane / 8) * 128 +
                                    (chunk ^ lane / 8) * 16);
      FOR_UNROLLED (int i = 0; i < LOOKUPS; ++i)
        FOR_UNROLLED (int first = 0; first < 32 && first < COLUMNS; first += ROWS)
          if (i * GATHER_THREADS + first < columns)
            gather_rows<ROWS>(args, to + i * GATHER_THREADS * 128, rows[i], first,
                              k + chunk * 16 / TOKEN_ITEM);
      arrive_after_copies(ring.full());
    }
  });
  wait_for_copies();
}

// In place. A thread loads CHUNKS before it stores any, since only two warps hide the latency.
template <int CHUNKS>
DEVICE void permute_chunks(uint4* first) {
  constexpr int STEP = STEP_BYTES / sizeof(uint4);
  uint4 loaded[CHUNKS][4];
  FOR_UNROLLED (int i = 0; i < CHUNKS; ++i)
    FOR_UNROLLED (int q = 0; q < 4; ++q) loaded[i][q] = first[i * PERMUTE_THREADS + q * STEP];
  FOR_UNROLLED (int i = 0; i < CHUNKS; ++i) {
    transpose_pairs(loaded[i]);
    FOR_UNROLLED (int p = 0; p < 4; ++p) first[i * PERMUTE_THREADS + p * STEP] = loaded[i][p];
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
