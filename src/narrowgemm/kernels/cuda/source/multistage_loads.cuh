// Fills the stages of multistage.cu. Every thread of the block takes part.
//
// Past K's end, everything is filled with zeros: a stray byte may be NaN. So the last K block needs
// no code of its own, and the pipeline may run on beyond it. Rows past the last token are
// left as they are, since rows never mix in a product, and the epilogue discards those.
#pragma once
#include "multistage_shared_memory.cuh"
#include "ptx.cuh"

// Shares out ROWS rows of PIECES pieces each, of which LANES adjacent threads take adjacent ones. A
// thread has PER_ROW pieces in each of its ROUNDS rows.
template <int ROWS, int PIECES, int LANES_ = PIECES % 8 == 0 ? 8 : PIECES & -PIECES>
struct Share {
  static constexpr int LANES = LANES_, PER_ROW = PIECES / LANES;
  static constexpr int ROW_STRIDE = THREADS / LANES, ROUNDS = ceil_div(ROWS, ROW_STRIDE);
  static_assert(PIECES % LANES == 0);

  DEVICE static u32 row(int round) { return threadIdx.x / LANES + round * ROW_STRIDE; }
  DEVICE static u32 piece(int i) { return threadIdx.x % LANES + i * LANES; }
  DEVICE static bool has_row(int round) {
    const int rows = min(ROWS - round * ROW_STRIDE, ROW_STRIDE);
    return rows * LANES == THREADS || threadIdx.x < rows * LANES;
  }
};

// The row of `b` behind a tile's column, clamped so that it is safe to read.
DEVICE int clamped_weight_row(const Arguments& args, const WorkTile& tile, int n) {
  return min(weight_row(args, tile, n), args.n - 1);
}

// One instruction, where the compiler would use two.
DEVICE const u8* row_address(const u8* first, u32 row, u32 row_stride) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(row), "r"(row_stride));
  return first;
}

// Copies tokens or codes, 16 bytes at a time.
template <class Staged>
class RowCopier {
  static constexpr int BLOCK_BYTES = BLOCK_K * Staged::BITS / 8;
  // Adjacent threads cover whole K steps, so that a thread's pieces lie at constant distances.
  using Pieces = Share<Staged::ROWS, BLOCK_BYTES / 16,
                       Staged::BITS == 6   ? 6
                       : BLOCK_BYTES % 128 ? 4
                                           : 8>;
  static constexpr int PIECE_STRIDE = 16 * Pieces::LANES;
  static_assert(PIECE_STRIDE % Staged::ROW_BYTES == 0);
  static_assert(Staged::ROW_BYTES < 128 || Pieces::ROW_STRIDE % 8 == 0);  // the swizzle's period

 public:
  static constexpr int COPIES = Pieces::ROUNDS * Pieces::PER_ROW;  // by a thread, for a K block

  // `row_of(i)` is the row of `view` behind the tile's row i, and each holds `length` values.
  template <class RowOf>
  DEVICE RowCopier(const View& view, int matrix, RowOf row_of, int length) {
    const u32 byte = 16 * Pieces::piece(0);
    FOR_UNROLLED (int round = 0; round < Pieces::ROUNDS; ++round)
      rows[round] = row_of(Pieces::row(round));
    from = view.at(matrix, 0) + byte, row_stride = view.row_stride;
    to = shared_address(
        Staged::offset(byte / Staged::ROW_BYTES, Pieces::row(0), byte % Staged::ROW_BYTES));
    bytes_left = length / 8 * Staged::BITS - byte;
  }

  // Starts one of the COPIES. Under SKIPS_ROWS, only if it is in the first `live_rows`.
  template <bool SKIPS_ROWS = false>
  DEVICE void start(int copy, u32 stage, u32 live_rows = 0) const {
    const int round = copy / Pieces::PER_ROW, ahead = copy % Pieces::PER_ROW * PIECE_STRIDE;
    // Only a row of FP6 can end inside a piece.
    const u32 valid = Staged::BITS == 6    ? max(0, min(bytes_left - ahead, 16))
                      : bytes_left > ahead ? 16
                                           : 0;
    const int distance = Staged::distance(ahead / Staged::ROW_BYTES, round * Pieces::ROW_STRIDE);
    cp_async_if<16>(SKIPS_ROWS ? Pieces::row(round) < live_rows : Pieces::has_row(round),
                    to + stage + distance, row_address(from, rows[round], row_stride) + ahead,
                    valid);
  }

  DEVICE void advance() {
    from += BLOCK_BYTES, bytes_left -= BLOCK_BYTES;
    // Nothing is read from here on. Were the stride constant, the compiler would keep each row's
    // offset, in twice the registers of its index.
    if (bytes_left <= 0) row_stride = 0;
  }

 private:
  const u8* from;
  u32 rows[Pieces::ROUNDS], row_stride, to;
  int bytes_left;
};

// The loaders of scales have two ways to a stage, and each uses one. `start` begins a cp.async, as
// far ahead as for the codes. What cp.async cannot copy goes through registers, one K block ahead:
// `fetch` comes before the multiplications that hide its latency, and `deposit` after them.
struct NoScales {
  template <class... Anything>
  DEVICE NoScales(const Anything&...) {}
  DEVICE void start(u32 stage) const {}
  DEVICE void advance_copies() {}
  DEVICE void fetch(const Arguments& args) {}
  DEVICE void deposit(u32 stage) const {}
};

// The weights' one-byte scales, in the largest pieces that their alignment allows.
template <int ROW_BYTES>
class ByteScaleLoader {
  static constexpr int ALIGNMENT = B.swizzled ? 4 : PROBLEM.scale_alignment;
  static constexpr int PIECE_BYTES = (ROW_BYTES | ALIGNMENT) & -(ROW_BYTES | ALIGNMENT);
  static constexpr bool IS_ASYNC = PIECE_BYTES >= 4;
  using Pieces = Share<BLOCK_N, ROW_BYTES / PIECE_BYTES>;
  using Piece = Select<PIECE_BYTES == 1, u8, u16>;

 public:
  DEVICE ByteScaleLoader(const Arguments& args, const WorkTile& tile)
      : bytes_left(args.k / SCALE_BLOCK_K - PIECE_BYTES * Pieces::piece(0)) {
    FOR_UNROLLED (int round = 0; round < Pieces::ROUNDS; ++round)
      from[round] =
          scales_of_row<B>(args.b, tile.group, clamped_weight_row(args, tile, Pieces::row(round))) +
          scale_column(B.swizzled, PIECE_BYTES * Pieces::piece(0));
  }

  DEVICE void start(u32 stage) const {
    if constexpr (IS_ASYNC)
      for_each_piece([&](int round, int i, u32 to, const u8* source, int left) {
        // Swizzled rows are padded to whole pieces, with any bytes.
        const u32 valid = B.swizzled ? max(0, min(left, 4)) : left > 0 ? PIECE_BYTES : 0;
        cp_async_if<PIECE_BYTES>(Pieces::has_row(round), shared_address(stage + to), source, valid);
      });
  }

  DEVICE void advance_copies() {
    if constexpr (IS_ASYNC) advance();
  }

  DEVICE void fetch(const Arguments&) {
    if constexpr (!IS_ASYNC) {
      for_each_piece([&](int round, int i, u32, const u8* source, int left) {
        held[round][i] = left > 0 ? __ldg((const Piece*)source) : 0;
      });
      advance();
    }
  }

  DEVICE void deposit(u32 stage) const {
    if constexpr (!IS_ASYNC)
      for_each_piece([&](int round, int i, u32 to, const u8*, int) {
        if (Pieces::has_row(round)) *(Piece*)(shared + stage + to) = held[round][i];
      });
  }

 private:
  const u8* from[Pieces::ROUNDS];
  int bytes_left;
  u32 held[Pieces::ROUNDS][Pieces::PER_ROW];

  template <class Visit>
  DEVICE void for_each_piece(Visit visit) const {
    FOR_UNROLLED (int round = 0; round < Pieces::ROUNDS; ++round)
      FOR_UNROLLED (int i = 0; i < Pieces::PER_ROW; ++i) {
        const int ahead = PIECE_BYTES * Pieces::LANES * i;
        const u32 to = scale_offset(MULTISTAGE.weight_scales, Pieces::row(round),
                                    PIECE_BYTES * Pieces::piece(i));
        visit(round, i, to, from[round] + scale_column(B.swizzled, ahead), bytes_left - ahead);
      }
  }

  DEVICE void advance() {
    FOR_UNROLLED (const u8*& row : from) row += scale_column(B.swizzled, ROW_BYTES);
    bytes_left -= ROW_BYTES;
  }
};

// The wide scales of the tokens or of the weights, which may have any type and strides.
template <const Encoding& E, bool OF_TOKENS>
class WideScaleLoader : public NoScales {
  static constexpr Region REGION = OF_TOKENS ? MULTISTAGE.token_scales : MULTISTAGE.weight_scales;
  using Pieces = Share<REGION.count, WIDE_SCALES>;

 public:
  DEVICE WideScaleLoader(const Arguments& args, const WorkTile& tile) {
    FOR_UNROLLED (int round = 0; round < Pieces::ROUNDS; ++round) {
      const int i = Pieces::row(round);
      rows[round] = LateScales<E>::of(
          OF_TOKENS ? args.a : args.b, tile.group,
          OF_TOKENS ? token_row(args, tile, i) : clamped_weight_row(args, tile, i));
    }
  }

  DEVICE void fetch(const Arguments& args) {
    FOR_UNROLLED (int round = 0; round < Pieces::ROUNDS; ++round)
      FOR_UNROLLED (int i = 0; i < Pieces::PER_ROW; ++i) {
        const int at = k + WIDE_SCALE_K * Pieces::piece(i);
        held[round][i] = at < args.k ? rows[round].at(OF_TOKENS ? args.a : args.b, at) : 0.f;
      }
    k += BLOCK_K;
  }

  DEVICE void deposit(u32 stage) const {
    FOR_UNROLLED (int round = 0; round < Pieces::ROUNDS; ++round)
      FOR_UNROLLED (int i = 0; i < Pieces::PER_ROW; ++i)
        if (Pieces::has_row(round))
          *(float*)(shared + stage +
                    scale_offset(REGION, Pieces::row(round), 4 * Pieces::piece(i))) =
              held[round][i];
  }

 private:
  LateScales<E> rows[Pieces::ROUNDS];
  float held[Pieces::ROUNDS][Pieces::PER_ROW];
  int k = 0;
};

// Loads a tile's K blocks, one after another.
class Loader {
 public:
  DEVICE Loader(const Arguments& args, const WorkTile& tile)
      : codes(
            args.b.data, tile.group, [&](int n) { return clamped_weight_row(args, tile, n); },
            args.k),
        weight_scales(args, tile),
        tokens(
            args.tokens, tile.group, [&](int m) { return token_row(args, tile, m); },
            INTERLEAVED_TOKENS ? ceil_div(args.k, STEP_K) * STEP_K : args.k),
        token_scales(args, tile),
        token_rows(tile.live_rows * MATH.rows_per_token) {}

  // Starts part `part` of `parts` of the next K block's copies. Weights go first, since they come
  // from further away than the tokens, which are usually in L2.
  DEVICE void start_copies(u32 stage, int part = 0, int parts = 1) const {
    constexpr int COPIES = Codes::COPIES + Tokens::COPIES;
    if (part == 0) weight_scales.start(stage);
    FOR_UNROLLED (int copy = 0; copy < COPIES; ++copy) {
      if (copy * parts / COPIES != part) continue;
      if (copy < Codes::COPIES) codes.start(copy, stage);
      else tokens.start<true>(copy - Codes::COPIES, stage, token_rows);
    }
  }

  // Call it once all the parts have started.
  DEVICE void finish_copies() {
    cp_async_commit();
    codes.advance(), weight_scales.advance_copies(), tokens.advance();
  }

  DEVICE void fetch_scales(const Arguments& args) {
    weight_scales.fetch(args), token_scales.fetch(args);
  }
  DEVICE void deposit_scales(u32 stage) const {
    weight_scales.deposit(stage), token_scales.deposit(stage);
  }

 private:
  using Codes = RowCopier<StagedCodes>;
  using Tokens = RowCopier<StagedTokens>;

  Codes codes;
  Select<FOLDS_SCALES, ByteScaleLoader<WEIGHT_SCALE_BYTES>,
         Select<WIDE_WEIGHT_SCALES, WideScaleLoader<B, false>, NoScales>>
      weight_scales;
  Tokens tokens;
  Select<WIDE_TOKEN_SCALES, WideScaleLoader<A, true>, NoScales> token_scales;
  int token_rows;
};
