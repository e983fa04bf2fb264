// The tile scheduler: turns a tile's index into a `WorkTile`. It is the only part of a kernel that
// knows how dense, batched, M-grouped, K-grouped and masked products divide into tiles.
#pragma once
#include "ptx.cuh"
#include "tile.cuh"

// Tiles are numbered down a band of this many along M, then across N, then on to the next band. So
// blocks that run at the same time share tokens and weights in L2. Masked groups are mostly dead
// rows, and with bands the same few persistent blocks would get all the live tiles.
// Each band reads all the weights, which for short tiles of two FP8 operands slows the product.
constexpr bool HAS_TALL_BANDS =
    PROBLEM.layout == Layout::dense && MATH.main_loop == MainLoop::stored && BLOCK_M <= 128;
constexpr int BAND_TILES = PROBLEM.layout == Layout::masked ? 1 : HAS_TALL_BANDS ? 16 : 4;
// Whether a tile with fewer tokens takes less time.
constexpr bool VARIABLE_WIDTH = TILE.m_granularity < BLOCK_M;

DEVICE int clamp_to(i64 value, int low, int high) {
  return value < low ? low : value > high ? high : value;
}

// An inclusive scan over the warp's lanes.
template <class Combine>
DEVICE u32 warp_scan(u32 value, Combine combine) {
  FOR_UNROLLED (int distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(WHOLE_WARP, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(earlier, value);
  }
  return value;
}

// Where the last group ends, under GroupKind::starts.
DEVICE i64 group_total(const Arguments& args) {
  if constexpr (PROBLEM.total_type == Type::none) return args.total_number;
  else return load_index<PROBLEM.total_type>(args.total.base, 0);
}

// The grouped axis is cut into groups + 2 segments: what precedes the first group, each group, and
// what follows the last. This is which of the caller's values belongs to a segment: its length
// under GroupKind::sizes, and otherwise its end.
template <GroupKind KIND = PROBLEM.group_kind>
DEVICE int entry_of(int segment) {
  return KIND == GroupKind::starts ? segment : segment - 1;
}

// Lane i returns the value of segment `first + i`, on an axis that is `extent` long. The host never
// reads the groups' values, so they may be anything. Here they are clamped into range.
template <GroupKind KIND = PROBLEM.group_kind>
DEVICE int segment_value(const Arguments& args, int first, int extent) {
  const int segment = first + threadIdx.x % 32, entry = entry_of<KIND>(segment);
  i64 given = 0;
  if (segment > args.groups) given = extent;
  else if (entry >= 0 && entry < args.groups)
    given = load_index<PROBLEM.group_type>(args.group_values.base, entry);
  else if (entry == args.groups) given = group_total(args);
  return clamp_to(given, 0, extent);
}

// Lane i returns the end of segment `first + i`, where `previous_end` is that of segment
// `first - 1`. The ends are clamped into order.
template <GroupKind KIND = PROBLEM.group_kind>
DEVICE int segment_end(const Arguments& args, int first, int previous_end, int extent) {
  const int value = segment_value(args, first, extent);
  if constexpr (KIND == GroupKind::sizes) {
    const auto add = [extent](u32 a, u32 b) { return min(a + b, u32(extent)); };
    return add(previous_end, warp_scan(value, add));
  } else if constexpr (KIND == GroupKind::ends || KIND == GroupKind::starts) {
    return warp_scan(max(value, previous_end), [](u32 a, u32 b) { return max(a, b); });
  } else {
    static_assert(UNHANDLED<KIND>);
  }
}

// The previous lane's `value`, or in lane 0, `first`.
DEVICE int of_previous_lane(int value, int first) {
  const int previous = __shfl_up_sync(WHOLE_WARP, value, 1);
  return threadIdx.x % 32 ? previous : first;
}

template <Layout LAYOUT = PROBLEM.layout>
class Scheduler {
 public:
  // Returns false when `index` is past the last tile. All lanes of a warp must call it together,
  // with indices that never decrease. The blocks of a multicast cluster share an index, and
  // `multicast_rank` gives them adjacent tiles along N.
  DEVICE bool find(const Arguments& args, int index, int multicast_rank, WorkTile& tile) {
    const int n_tiles = ceil_div(out_columns(args), TILE_OUT_COLUMNS * TILE.multicast);
    Span span{0, 0, args.m, args.m};
    tile.k_begin = 0, tile.k_end = args.k;
    if constexpr (LAYOUT == Layout::m_grouped) {
      if (!find_segment(args, n_tiles, index, span)) return false;
    } else {
      const int per_matrix = ceil_div(args.m, TILE_TOKENS) * n_tiles;
      if (index >= per_matrix * args.groups) return false;
      if (index >= per_matrix) span.group = index / per_matrix, index %= per_matrix;
      if constexpr (LAYOUT == Layout::masked)
        span.live_end =
            clamp_to(load_index<PROBLEM.group_type>(args.group_values.base, span.group), 0, args.m);
      else if constexpr (LAYOUT == Layout::k_grouped) find_k_range(args, span.group, tile);
      else if constexpr (LAYOUT != Layout::dense) static_assert(UNHANDLED<LAYOUT>);
    }

    // From here on, `index` counts the tiles of the span.
    const int m_tiles = ceil_div(span.end - span.start, TILE_TOKENS);
    int top = 0, bottom = TILE_TOKENS;
    if (m_tiles > 1) {
      const int band_top = index / (BAND_TILES * n_tiles) * BAND_TILES,
                band_height = min(BAND_TILES, m_tiles - band_top);
      index -= band_top * n_tiles;
      // Tiles differ in size. Rotating by the group keeps the largest from the same few blocks.
      const int m_tile = band_top + (index + span.group) % band_height;
      index /= band_height;
      top = first_row_of(m_tile, m_tiles, span.end - span.start),
      bottom = first_row_of(m_tile + 1, m_tiles, span.end - span.start);
    }
    tile.group = span.group;
    tile.out_row = span.start + top;
    tile.out_column = (index * TILE.multicast + multicast_rank) * TILE_OUT_COLUMNS;
    tile.rows = min(bottom - top, span.end - tile.out_row);
    tile.live_rows = max(0, min(bottom - top, span.live_end - tile.out_row));
    return true;
  }

 private:
  // Rows [start, end) of the result, which share a matrix of `b`. From `live_end` on they are zero.
  struct Span {
    int group, start, end, live_end;
  };

  // With variable widths, rows are shared evenly among the tiles. Every tile dequantises all of its
  // weights, so a last tile of a few rows would cost nearly as much as a full one.
  DEVICE static int first_row_of(int m_tile, int m_tiles, int rows) {
    if constexpr (!VARIABLE_WIDTH) return m_tile * TILE_TOKENS;
    constexpr int UNIT = TILE.m_granularity / MATH.rows_per_token;
    const u32 units = ceil_div(rows, UNIT);
    return (m_tile * (units / m_tiles) + min(u32(m_tile), units % m_tiles)) * UNIT;
  }

  // The search for an M-grouped tile looks at a "window" of 32 segments at a time, one in each
  // lane, and resumes where it last stopped: at the window that starts with segment `window`, and
  // has this many rows and tiles before it. At first it is at an empty one, before all others.
  int window = -32, rows_before = 0, tiles_before = 0;
  int rows_end = 0, tiles_end = 0;  // of the lane's segment

  // Where widths differ enough to matter, it goes over the segments twice, and leaves those whose
  // tiles are at most three quarters full for the second pass. With the quick tiles last, blocks
  // end closer together.
  static constexpr bool TWO_PASSES = VARIABLE_WIDTH && BLOCK_M > 32;
  bool in_second_pass = false;

  // How many tiles along M a segment has in the current pass.
  DEVICE int m_tiles_in_pass(int rows) const {
    const int m_tiles = ceil_div(rows, TILE_TOKENS);
    const bool is_quick = TWO_PASSES && rows <= m_tiles * (TILE_TOKENS * 3 / 4);
    return is_quick == in_second_pass ? m_tiles : 0;
  }

  // Finds the segment that holds tile `index`, and makes `index` count from that segment's first.
  DEVICE bool find_segment(const Arguments& args, int n_tiles, int& index, Span& span) {
    if (window < 0) index += cache_group_values(args);
    u32 lanes_past_index;
    while (!(lanes_past_index = __ballot_sync(WHOLE_WARP, index < tiles_end)))
      if (!next_window(args, n_tiles, index)) return false;
    const int lane = __ffs(lanes_past_index) - 1, group = window + lane - 1;
    const bool is_group = group >= 0 && group < args.groups;
    const int previous_end = __shfl_sync(WHOLE_WARP, rows_end, lane - 1),
              previous_tiles = __shfl_sync(WHOLE_WARP, tiles_end, lane - 1);
    span.group = is_group ? group : 0;
    span.start = lane ? previous_end : rows_before;
    span.end = __shfl_sync(WHOLE_WARP, rows_end, lane);
    span.live_end = is_group ? span.end : span.start;
    index -= lane ? previous_tiles : tiles_before;
    return true;
  }

  // Brings all the values into L1 at once, so that no window waits for L2 by itself. It returns 0,
  // in a way that keeps the compiler from dropping the loads.
  DEVICE static int cache_group_values(const Arguments& args) {
    constexpr int SECTOR_VALUES = PROBLEM.group_type == Type::int64 ? 4 : 8;
    if (args.groups < 32) return 0;
    int bits = 0;
    FOR_UNROLLED (int i = 0; i < 4; ++i) {
      const int entry = min(int(32 * i + threadIdx.x % 32) * SECTOR_VALUES, args.groups - 1);
      bits |= load_index<PROBLEM.group_type>(args.group_values.base, entry);
    }
    return warp_uniform(bits * opaque_false(args));
  }

  // Moves on, but not past the window that holds tile `index`. Returns false at the end.
  DEVICE bool next_window(const Arguments& args, int n_tiles, int index) {
    window += 32;
    rows_before = __shfl_sync(WHOLE_WARP, rows_end, 31);
    tiles_before = __shfl_sync(WHOLE_WARP, tiles_end, 31);
    if (window > args.groups + 1) {
      if (!TWO_PASSES || in_second_pass) return false;
      in_second_pass = true, window = rows_before = 0;
    }
    skip_windows(args, n_tiles, index);
    rows_end = segment_end(args, window, rows_before, args.m);
    const int tiles = m_tiles_in_pass(rows_end - of_previous_lane(rows_end, rows_before)) * n_tiles;
    tiles_end = tiles_before + warp_scan(tiles, [](u32 a, u32 b) { return a + b; });
    return true;
  }

  // Passes the windows that end before tile `index`. That needs only sums, which take one
  // instruction where a scan takes ten. A lone warp waits for each result, so it sums a batch of
  // windows side by side. It stops where ends would need clamping.
  DEVICE void skip_windows(const Arguments& args, int n_tiles, int index) {
    constexpr int BATCH = 4;
    constexpr u32 MOST_ROWS = 1 << 26;  // so that the sum of 32 cannot overflow
    bool passes = true;
    while (passes && window + 63 <= args.groups) {
      u32 all_rows[BATCH], all_tiles[BATCH];
      u64 all_bits = 0;
      int previous_end = rows_before;
      FOR_UNROLLED (int i = 0; i < BATCH; ++i) {
        const int entry = entry_of(window + 32 * i + threadIdx.x % 32);
        i64 given = load_index<PROBLEM.group_type>(args.group_values.base,
                                                   min(max(entry, 0), args.groups - 1));
        if (i == 0 && entry < 0) given = 0;
        int rows = given;
        if constexpr (PROBLEM.group_kind != GroupKind::sizes) {
          rows -= of_previous_lane(given, previous_end);
          previous_end = __shfl_sync(WHOLE_WARP, int(given), 31);
        }
        all_bits |= PROBLEM.group_type == Type::int64 ? given | u32(rows) : u32(given | rows);
        all_rows[i] = __reduce_add_sync(WHOLE_WARP, u32(rows));
        all_tiles[i] = __reduce_add_sync(WHOLE_WARP, u32(m_tiles_in_pass(rows))) * n_tiles;
      }
      passes = !__ballot_sync(WHOLE_WARP, all_bits >= MOST_ROWS);
      FOR_UNROLLED (int i = 0; i < BATCH; ++i) {
        passes &= (window + 32 <= args.groups) & (all_rows[i] <= args.m - rows_before) &
                  (all_tiles[i] <= index - tiles_before);
        if (passes) window += 32, rows_before += all_rows[i], tiles_before += all_tiles[i];
      }
    }
  }

  // Group g runs along K from the end of segment g to the end of segment g + 1.
  DEVICE static void find_k_range(const Arguments& args, int group, WorkTile& tile) {
    for (int first = 0, previous_end = 0; first <= group + 1; first += 32) {
      const int end = segment_end(args, first, previous_end, args.k);
      if (first <= group) tile.k_begin = __shfl_sync(WHOLE_WARP, end, group % 32);
      tile.k_end = __shfl_sync(WHOLE_WARP, end, (group + 1) % 32);
      previous_end = __shfl_sync(WHOLE_WARP, end, 31);
    }
  }
};

// For a kernel that has a block for each tile. Under DEPENDENT_LAUNCH, it also waits for the
// previous kernel, which may still be writing the groups' sizes. A dense product has none, so it
// can wait later.
template <bool DEPENDENT_LAUNCH>
DEVICE bool find_only_tile(const Arguments& args, WorkTile& tile) {
  constexpr bool HAS_GROUPS = PROBLEM.layout != Layout::dense;
  if constexpr (DEPENDENT_LAUNCH && HAS_GROUPS) wait_for_previous_kernel();
  if (!Scheduler().find(args, blockIdx.x, 0, tile)) return false;
  if constexpr (DEPENDENT_LAUNCH && !HAS_GROUPS) wait_for_previous_kernel();
  return true;
}
