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

// Calls `work(digit, i)` for 8 digits from `first` on. They are read as two words, since loads are
// what the counting pass runs short of.
template <typename Work>
TPUINPUT_INLINE void ForEightDigits(const uint16_t* digits, size_t first, Work work) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  const uint64_t words[] = {Load<uint64_t>(digits + first), Load<uint64_t>(digits + first + 4)};
#pragma GCC unroll 8
  for (size_t i = 0; i < 8; ++i) work(uint16_t(words[i / 4] >> 16 * (i % 4)), i);
}

// How keys and lows become items, and what orders them.
struct Packing {
  uint32_t low_bits, first_low;
  uint32_t shift, digit_bits;
};

// Writes each id's digit, and sets `starts[d]` to how many are less than d. With `kPack`, it also
// turns the lows into items. The vectors' work hides behind that of the counters.
template <bool kPack>
__attribute__((noinline)) void CountDigits(const uint32_t* keys, uint32_t* lows, size_t count,
                                           const Packing how, uint16_t* digits, uint32_t* starts) {
  const size_t size = size_t{1} << how.digit_bits;
  for (size_t i = 0; i < size; i += kLanes) Store(starts + i, Lanes{});
  constexpr size_t kPair = 2 * kLanes, kLag = 2 * kPair;  // So that the digits have been stored.
  const Lanes after[] = {Load(lows + count), Load(lows + count + kLanes)};
  size_t counted = 0;
  for (size_t i = 0; i < count; i += kPair) {
    const Lanes loaded[] = {Load(keys + i), Load(keys + i + kLanes)};
    const uint32_t mask = size - 1;
    Store(digits + i, Narrowed(loaded[0] >> how.shift & mask, loaded[1] >> how.shift & mask));
    for (size_t j = 0; kPack && j < 2; ++j) {
      uint32_t* const low = lows + i + j * kLanes;
      Store(low, loaded[j] << how.low_bits | (Load(low) - how.first_low));
    }
    if (i < kLag) continue;
#pragma GCC unroll 4
    for (size_t j = 0; j < kPair; j += 8, counted += 8) {
      ForEightDigits(digits, counted, [=](size_t digit, size_t) { ++starts[digit]; });
    }
  }
  for (; counted < count; ++counted) ++starts[digits[counted]];
  Store(lows + count, after[0]), Store(lows + count + kLanes, after[1]);
  ExclusiveScan(starts, size);
}

// Moves each value to the next place for its digit. Taking eight places before storing to any lets
// the counters' loads run ahead; one at a time, the CPU waits to see if a store hit them.
// Fetching each bucket's next line early saves a sixth of a task that outgrows the cache.
__attribute__((noinline)) void Scatter(const uint16_t* digits, const uint32_t* values, size_t count,
                                       uint32_t* next, uint32_t* to) {
  size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    uint32_t places[8];
    ForEightDigits(digits, i, [&](size_t digit, size_t j) {
      places[j] = next[digit]++;
      __builtin_prefetch(to + places[j] + 8, 1);
    });
#pragma GCC unroll 4
    for (size_t j = 0; j < 8; j += 2) {
      const auto pair = Load<uint64_t>(values + i + j);
      to[places[j]] = pair, to[places[j + 1]] = pair >> 32;
    }
  }
  for (; i < count; ++i) to[next[digits[i]]++] = values[i];
}
