// Turns a tile's number into its work. This is all that differs between dense and grouped products.
#pragma once
#include "arguments.cuh"

// Tiles that run together share a few token tiles and sweep the channels, so that both stay in L2.
// Masked groups are mostly dead rows, and a band would deal all the live ones to the same blocks.
constexpr int BAND = LAYOUT == Layout::masked ? 1 : 4;
// Whether a tile with fewer tokens takes less time. Its widths are all multiples of GRAIN.
constexpr bool ADAPTS = GRAIN < COLUMNS;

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

// The ragged axis is cut into segments: what precedes the first group, each group, and what
// follows the last. Lane i finds the end of segment `first + i`, clamped into range and order.
DEVICE int segment_end(const Arguments& args, int first, int previous_end, int extent) {
  const int segment = first + threadIdx.x % 32;
  const int entry = EDGES == Edges::starts ? segment : segment - 1;
  i64 given = 0;
  if (segment > args.groups) given = extent;
  else if (entry >= 0 && entry < args.groups) given = load_index<EDGE_TYPE>(args.edges.base, entry);
  else if (entry == args.groups)
    given =
        TOTAL_TYPE == Type::none ? args.total_number : load_index<TOTAL_TYPE>(args.total.base, 0);
  if constexpr (EDGES == Edges::sizes) {
    const auto add = [extent](u32 a, u32 b) { return min(a + b, u32(extent)); };
    return add(previous_end, warp_scan(clamp_to(given, 0, extent), add));
  } else {
    return warp_scan(clamp_to(given, previous_end, extent), [](u32 a, u32 b) { return max(a, b); });
  }
}

// Every lane of a warp must call `find` together, with tile numbers that never decrease.
// The blocks of a multicast cluster take one tile number, and neighbouring channels.
class Scheduler {
 public:
  DEVICE bool find(const Arguments& args, int tile, int neighbour, Work& work) {
    const int across = ceil_div(output_width(args), TILE_OUTPUTS * MULTICAST);
    Span span{0, 0, args.m, args.m};
    work.k_begin = 0, work.k_end = args.k;
    if constexpr (LAYOUT == Layout::m_grouped) {
      if (!find_segment(args, across, tile, span)) return false;
    } else {
      const int per_matrix = ceil_div(args.m, TILE_TOKENS) * across;
      if (tile >= per_matrix * args.groups) return false;
      if (tile >= per_matrix) span.group = tile / per_matrix, tile %= per_matrix;
      if constexpr (LAYOUT == Layout::masked)
        span.live_end = clamp_to(load_index<EDGE_TYPE>(args.edges.base, span.group), 0, args.m);
      if constexpr (LAYOUT == Layout::k_grouped) find_depth(args, span.group, work);
    }

    const int down = ceil_div(span.end - span.start, TILE_TOKENS);
    int top = 0, bottom = TILE_TOKENS;
    if (down > 1) {
      const int band = tile / (BAND * across) * BAND, in_band = min(BAND, down - band);
      tile -= band * across;
      // Tiles differ in height, and without the rotation the same blocks would get every tall one.
      const int token_tile = band + (tile + span.group) % in_band;
      tile /= in_band;
      top = tile_top(token_tile, down, span.end - span.start),
      bottom = tile_top(token_tile + 1, down, span.end - span.start);
    }
    work.group = span.group;
    work.token = span.start + top;
    work.output = (tile * MULTICAST + neighbour) * TILE_OUTPUTS;
    work.tokens = min(bottom - top, span.end - work.token);
    work.live = max(0, min(bottom - top, span.live_end - work.token));
    return true;
  }

 private:
  struct Span {
    int group, start, end, live_end;
  };

  // Where a width can adapt, rows are shared out evenly: a sliver at the end would cost nearly as
  // much as a full tile, in decoding.
  DEVICE static int tile_top(int tile, int tiles, int rows) {
    if constexpr (!ADAPTS) return tile * TILE_TOKENS;
    const u32 grains = ceil_div(rows, GRAIN / PLANES);
    return (tile * (grains / tiles) + min(u32(tile), grains % tiles)) * (GRAIN / PLANES);
  }

  // The window of 32 segments where the last search ended, and the rows and tiles before it.
  int window = 0, rows_before = 0, tiles_before = 0;
  // Groups with narrow, quick tiles come after all the others, so that blocks end together.
  bool in_narrow_pass = false;

  // Also makes `tile` count from the span's first.
  DEVICE bool find_segment(const Arguments& args, int across, int& tile, Span& span) {
    while (true) {
      if (window > args.groups + 1) {
        if (!ADAPTS || in_narrow_pass) return false;
        in_narrow_pass = true, window = rows_before = 0;
      }
      const int end = segment_end(args, window, rows_before, args.m);
      const int neighbours_end = __shfl_up_sync(WHOLE_WARP, end, 1);
      const int start = threadIdx.x % 32 ? neighbours_end : rows_before,
                down = ceil_div(end - start, TILE_TOKENS);
      const bool is_narrow = ADAPTS && end - start <= down * (TILE_TOKENS * 3 / 4);
      const int own = is_narrow == in_narrow_pass ? down * across : 0;
      const int through = tiles_before + warp_scan(own, [](u32 a, u32 b) { return a + b; });
      if (const u32 holders = __ballot_sync(WHOLE_WARP, tile < through)) {
        const int lane = __ffs(holders) - 1, group = window + lane - 1;
        const bool is_group = group >= 0 && group < args.groups;
        span.group = is_group ? group : 0;
        span.start = __shfl_sync(WHOLE_WARP, start, lane);
        span.end = __shfl_sync(WHOLE_WARP, end, lane);
        span.live_end = is_group ? span.end : span.start;
        tile -= __shfl_sync(WHOLE_WARP, through - own, lane);
        return true;
      }
      window += 32;
      rows_before = __shfl_sync(WHOLE_WARP, end, 31);
      tiles_before = __shfl_sync(WHOLE_WARP, through, 31);
    }
  }

  // Group g runs from the end of segment g to the end of segment g + 1.
  DEVICE static void find_depth(const Arguments& args, int group, Work& work) {
    for (int first = 0, previous_end = 0; first <= group + 1; first += 32) {
      const int end = segment_end(args, first, previous_end, args.k);
      if (first <= group) work.k_begin = __shfl_sync(WHOLE_WARP, end, group % 32);
      work.k_end = __shfl_sync(WHOLE_WARP, end, (group + 1) % 32);
      previous_end = __shfl_sync(WHOLE_WARP, end, 31);
    }
  }
};
