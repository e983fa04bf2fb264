// Instructions that a warp's lanes execute together. Tensor cores accumulate as IEEE fp32 does.

static float element(int type, u64 bits, int index) {
  return narrow_values[type - T_f16][as_integer(type, bits >> BITS[type] * index)];
}

static void shuffle(Thread* lanes, const Instruction* in, u32 members) {
  u32 values[32];
  for (int lane = 0; lane < 32; ++lane) values[lane] = R(&lanes[lane], in, 2);
  for (int lane = 0; lane < 32; ++lane) {
    if (!(members >> lane & 1)) continue;
    const int given = R(&lanes[lane], in, 3) % 32, segment = R(&lanes[lane], in, 4) >> 8 & 31;
    const int source = HAS(in, up)     ? lane - given
                       : HAS(in, bfly) ? lane ^ given
                                       : (lane & segment) | (given & ~segment);
    const bool inside = source >= (lane & segment);
    require(!inside || members >> source & 1, "a shuffle reads a lane that takes no part");
    R(&lanes[lane], in, 0) = values[inside ? source : lane], R(&lanes[lane], in, 1) = inside;
  }
}

static void ballot(Thread* lanes, const Instruction* in) {
  u32 votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= (R(&lanes[lane], in, 1) & 1) << lane;
  for (int lane = 0; lane < 32; ++lane) R(&lanes[lane], in, 0) = votes;
}

static void load_matrices(Thread* lanes, const Instruction* in) {
  const int count = in->count - 2;
  u16 values[4][64];
  for (int lane = 0; lane < 8 * count; ++lane) {
    const u16* const row =
        (const u16*)shared_at(R(&lanes[lane], in, count) + R(&lanes[lane], in, count + 1), 16, 16);
    for (int i = 0; i < 8; ++i)
      values[lane / 8][HAS(in, trans) ? 8 * i + lane % 8 : lane % 8 * 8 + i] = row[i];
  }
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < count; ++i)
      R(&lanes[lane], in, i) = values[i][2 * lane] | (u32)values[i][2 * lane + 1] << 16;
}

static void reduce_add(Thread* lanes, const Instruction* in) {
  u32 sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += R(&lanes[lane], in, 1);
  for (int lane = 0; lane < 32; ++lane) R(&lanes[lane], in, 0) = sum;
}

static void store_matrices(Thread* lanes, const Instruction* in) {
  for (int lane = 0; lane < 32; ++lane) {
    u16* const row = (u16*)shared_at(R(&lanes[lane], in, 0) + R(&lanes[lane], in, 1), 16, 16);
    for (int i = 0; i < 8; ++i) {
      const int place = HAS(in, trans) ? 8 * i + lane % 8 : lane % 8 * 8 + i;
      row[i] = R(&lanes[place / 2], in, 2 + lane / 8) >> place % 2 * 16;
    }
  }
}

// A warp's 16 rows, of 32 bytes each, from four registers of each lane.
static void rows_from_registers(float rows[16][32], Thread* lanes, const Instruction* in, int at) {
  const int per_word = 32 / BITS[in->type];
  for (int lane = 0; lane < 32; ++lane)
    for (int word = 0; word < 4; ++word)
      for (int i = 0; i < per_word; ++i)
        rows[lane / 4 + word % 2 * 8][(word / 2 * 4 + lane % 4) * per_word + i] =
            element(in->type, R(&lanes[lane], in, at + word), i);
}

// Writes rows x columns to the instruction's first operands. Unless `addend` is negative, the
// operands from that index on are added to it.
static void accumulate(Thread* lanes, const Instruction* in, float rows[16][32],
                       float columns[32][256], int width, int addend) {
  for (int row = 0; row < 16; ++row) {
    float products[256];
    memset(products, 0, width * sizeof(float));
    for (int k = 0; k < 256 / BITS[in->type]; ++k)
      for (int column = 0; column < width; ++column)
        products[column] += rows[row][k] * columns[k][column];
    for (int column = 0; column < width; ++column) {
      Thread* const lane = &lanes[row % 8 * 4 + column % 8 / 2];
      const int i = column / 8 * 4 + row / 8 * 2 + column % 2;
      const float before = addend < 0 ? 0 : CAST(u32, float, R(lane, in, addend + i));
      R(lane, in, i) = CAST(float, u32, before + products[column]);
    }
  }
}

static void mma(Thread* lanes, const Instruction* in) {
  float rows[16][32], columns[32][256];
  rows_from_registers(rows, lanes, in, 4);
  const int per_word = 32 / BITS[in->source_type];
  for (int k = 0; k < 8 * per_word; ++k)
    for (int column = 0, word = k / per_word; column < 8; ++column)
      columns[k][column] = element(
          in->source_type, R(&lanes[4 * column + word % 4], in, 8 + word / 4), k % per_word);
  accumulate(lanes, in, rows, columns, 8, 10);
}

static u64 checksum(u32 start, u32 bytes) {
  const u64* const words = (const u64*)shared_at(start, bytes, 1024);
  u64 sum = 0;
  for (u32 i = 0; i < bytes / 8; ++i) sum += words[i] ^ words[i] >> 29;
  return sum;
}

// Value k of row r goes to `to[r * row_step + k * k_step]`.
static void read_operand(Thread* leader, u64 descriptor, int type, int first_row, int count,
                         float* to, int row_step, int k_step) {
  require(descriptor >> 14 == (1ull << 62 | 64ull << 32) >> 14, "a descriptor is of another kind");
  const u32 start = (leader->rank << RANK_SHIFT) + (descriptor % (1 << 14) << 4) + 128 * first_row;
  const u32 whole = start / 128 * 128, per_word = 64 / BITS[type];
  const u8* const tile = shared_at(whole, 128 * count, 1024);
  for (int row = 0; row < count; ++row)
    for (int word = 0; word < 4; ++word) {
      const u64 bits = *(const u64*)(tile + swizzled(start - whole + 128 * row + 8 * word));
      for (int i = 0; i < per_word; ++i)
        to[row * row_step + (word * per_word + i) * k_step] = element(type, bits, i);
    }
  for (int i = 0; i < leader->reading_count; ++i)
    if (leader->readings[i].start == whole && leader->readings[i].group == leader->wgmma_groups)
      return;
  require(leader->reading_count < MOST_IN_FLIGHT, "too many wgmma are in flight");
  leader->readings[leader->reading_count++] =
      (Reading){whole, 128 * count, leader->wgmma_groups, checksum(whole, 128 * count)};
}

// The product is computed at once. The hardware may read shared memory at any time until the wait,
// so `retire_wgmma` checks there that the operands have not changed. `scale_d` is the index of the
// operand that says whether to accumulate.
static void wgmma(Thread* lanes, const Instruction* in) {
  const int scale_d = in->count - (BITS[in->type] == 16 ? 4 : 3);
  const bool from_registers = (scale_d - 5) % 4 == 0;
  const int accumulators = scale_d - (from_registers ? 5 : 2);
  float rows[16][32], columns[32][256];
  if (from_registers) rows_from_registers(rows, lanes, in, accumulators);
  else
    read_operand(lanes, R(lanes, in, accumulators), in->type, lanes->index % 128 / 2, 16, *rows, 32,
                 1);
  read_operand(lanes, R(lanes, in, scale_d - 1), in->source_type, 0, 2 * accumulators, *columns, 1,
               256);
  accumulate(lanes, in, rows, columns, 2 * accumulators, R(lanes, in, scale_d) & 1 ? 0 : -1);
}

static void retire_wgmma(Thread* leader, u32 in_flight) {
  int kept = 0;
  for (int i = 0; i < leader->reading_count; ++i) {
    const Reading reading = leader->readings[i];
    if (reading.group + in_flight >= leader->wgmma_groups) leader->readings[kept++] = reading;
    else
      require(checksum(reading.start, reading.bytes) == reading.checksum,
              "shared memory changed under a wgmma in flight");
  }
  leader->reading_count = kept;
}

// Executes the instruction if every lane that takes part has reached it, and says whether it did.
static bool execute_together(Thread* thread, const Instruction* in) {
  Thread* const lanes = thread - thread->index % 32;
  const u32 members = in->operation == OP_shfl ? R(thread, in, 5) : ~0u;
  for (int lane = 31; lane >= 0; --lane)
    if (members >> lane & 1 && (lanes[lane].next != thread->next || !lanes[lane].parked))
      return false;
  switch (in->operation) {
    case OP_shfl: shuffle(lanes, in, members); break;
    case OP_ballot: ballot(lanes, in); break;
    case OP_ldmatrix: load_matrices(lanes, in); break;
    case OP_reduce_add: reduce_add(lanes, in); break;
    case OP_stmatrix: store_matrices(lanes, in); break;
    case OP_mma: mma(lanes, in); break;
    case OP_wgmma: wgmma(lanes, in); break;
    case OP_wgmma_commit: ++lanes->wgmma_groups; break;
    case OP_wgmma_wait: retire_wgmma(lanes, R(lanes, in, 0));
  }
  for (int lane = 0; lane < 32; ++lane)
    if (members >> lane & 1) lanes[lane].parked = false, ++lanes[lane].next;
  return true;
}
