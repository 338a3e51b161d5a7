// One stable pass of a counting sort. See all.h.

// In each run of 2 * kHalf lanes, adds the first half's total to the second half's sums.
template <size_t kHalf>
TPUINPUT_INLINE void AddHalves(Lanes& sums, Lanes& totals) {
  if constexpr (kHalf < kLanes) {
    const Lanes others = Flipped<kHalf>(totals);
    sums += Blend<kHalf>(Lanes{}, others);
    totals += others;
    AddHalves<2 * kHalf>(sums, totals);
  }
}

// Replaces each of `size` counts with the sum of those before it.
TPUINPUT_INLINE void ExclusiveScan(uint32_t* counts, size_t size) {
  Lanes before = {};
  for (size_t i = 0; i < size; i += kLanes) {
    const Lanes counted = Load(counts + i);
    Lanes sums = {}, total = counted;
    AddHalves<1>(sums, total);
    Store(counts + i, before + sums);
    before += total;
  }
}

// Calls `work(digit, i)` for 8 digits from `first` on. They are read in pairs: singly, the CPU runs
// short of loads, and in fours, of instructions.
template <typename Work>
TPUINPUT_INLINE void ForEightDigits(const uint16_t* digits, size_t first, Work work) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  uint32_t pairs[4];
#pragma GCC unroll 4
  for (size_t i = 0; i < 4; ++i) pairs[i] = Load<uint32_t>(digits + first + 2 * i);
#pragma GCC unroll 8
  for (size_t i = 0; i < 8; ++i) work(i % 2 ? pairs[i / 2] >> 16 : uint16_t(pairs[i / 2]), i);
}

// Moves each value to the next place for its digit. Taking eight places before storing to any lets
// the counters' loads run ahead; one at a time, the CPU waits to see if a store hit them.
__attribute__((noinline)) void Scatter(const uint16_t* digits, const uint32_t* values, size_t count,
                                       uint32_t* next, uint32_t* to) {
  size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    uint32_t places[8];
    ForEightDigits(digits, i, [&](size_t digit, size_t j) { places[j] = next[digit]++; });
#pragma GCC unroll 8
    for (size_t j = 0; j < 8; ++j) to[places[j]] = values[i + j];
  }
  for (; i < count; ++i) to[next[digits[i]]++] = values[i];
}
