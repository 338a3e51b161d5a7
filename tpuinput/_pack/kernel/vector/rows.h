// The loops before the sort that go row by row: samples, scales and weights. See all.h.

// Calls `work(row, first id, length)`, and returns false as soon as that does or a row is unsound.
template <typename Work>
TPUINPUT_INLINE bool ForEachRow(const Rows& rows, Work work) {
  uint64_t begin = rows.begin, end;
  for (uint32_t row = 0; row < rows.count; ++row, begin = end) {
    // Each offset is read once, so a caller that changes them meanwhile cannot lead us astray.
    end = rows.offsets != nullptr ? rows.offsets[row + 1] : begin + rows.width;
    if (end < begin || end > rows.end || end - begin > rows.max_length) return false;
    if (!work(row, begin - rows.begin, end - begin)) return false;
  }
  return begin == rows.end;
}

// Writes whole blocks, into the slack or what the next row overwrites, to spare a branch an id.
template <size_t kBlock>
TPUINPUT_INLINE void Repeat(uint32_t* to, size_t count, uint32_t value) {
  size_t done = 0;
  do {
    for (size_t i = 0; i < kBlock; i += kLanes) Store(to + done + i, All(value));
  } while ((done += kBlock) < count);
}

bool NumberRows(const Rows& given, uint32_t* samples) {
  const Rows rows = given;
  if (rows.offsets == nullptr) {
    const size_t width = rows.width;
    if (width > rows.max_length) return false;
    if (samples != nullptr && width == 1) {
      for (uint32_t row = 0; row < rows.count; row += kLanes) {
        Store(samples + row, Iota() + (rows.first_sample + row));
      }
    } else if (samples != nullptr) {
      for (uint32_t row = 0; row < rows.count; ++row) {
        Repeat<kLanes>(samples + row * width, width, rows.first_sample + row);
      }
    }
    if (rows.scales != nullptr) std::fill_n(rows.scales, rows.count, ScaleOf(rows.combiner, width));
    return true;
  }
  return ForEachRow(rows, [&](uint32_t row, size_t at, size_t length) TPUINPUT_INLINE_LAMBDA {
    Repeat<32>(samples + at, length, rows.first_sample + row);
    if (rows.scales != nullptr) rows.scales[row] = ScaleOf(rows.combiner, length);
    return true;
  });
}

template <size_t... kLane>
TPUINPUT_INLINE void StorePairs(Weighted* to, Lanes samples, Lanes weights,
                                std::index_sequence<kLane...>) {
  Store(to, Shuffled<(kLane % 2 ? kLanes + kLane / 2 : kLane)...>(samples, weights));
  Store(to + kLanes / 2,
        Shuffled<(kLane % 2 ? kLanes + (kLanes + kLane) / 2 : kLane)...>(samples, weights));
}

// Takes `kBlock` weights at a time, whatever is left of the row, so that most rows need no loop.
template <Combiner kCombiner, size_t kBlock>
__attribute__((noinline)) bool PairBlocks(const Rows rows, const float* weights, Weighted* pairs) {
  // The input has no slack, so its last blocks come from a copy. Without weights, all do.
  const size_t size = rows.end - rows.begin;
  const size_t copied = weights == nullptr ? 0 : size - std::min(size, kBlock);
  const size_t place_mask = weights == nullptr ? 0 : SIZE_MAX;
  float copy[2 * kBlock];
  std::fill_n(copy, 2 * kBlock, 1);
  if (weights != nullptr) std::copy(weights + copied, weights + size, copy);

  return ForEachRow(rows, [&](uint32_t row, size_t at, size_t length) TPUINPUT_INLINE_LAMBDA {
    RowTotal<kCombiner, std::max(kLanes / 2, size_t{4})> total;
    const Lanes sample = All(rows.first_sample + row);
    size_t done = 0;
    do {
      const size_t place = at + done;
      const float* block =
          place < copied ? weights + place : copy + ((place - copied) & place_mask);
      FetchAhead<kBlock>(block);
      if constexpr (kCombiner != Combiner::kSum) total.template Add<kBlock>(block, length - done);
#pragma GCC unroll 8
      for (size_t i = 0; i < kBlock; i += kLanes) {
        StorePairs(pairs + place + i, sample, Load(block + i), EachLane<Lanes>());
      }
    } while ((done += kBlock) < length);
    if constexpr (kCombiner == Combiner::kSum) {
      if (rows.scales != nullptr) rows.scales[row] = 1;
      return true;
    } else {
      const double exact = total.Divisor();  // Finite if and only if all the weights are.
      rows.scales[row] = FloatDivisor<2>(exact, &pairs[at].weight, length);
      return std::fabs(exact) <= std::numeric_limits<double>::max();
    }
  });
}

template <Combiner kCombiner>
bool PairRowsOf(const Rows& rows, const float* weights, Weighted* pairs) {
  const bool brief = rows.end - rows.begin <= uint64_t{rows.count} * 8;
  return (brief ? PairBlocks<kCombiner, 16> : PairBlocks<kCombiner, 32>)(rows, weights, pairs);
}

bool PairRows(const Rows& rows, const float* weights, Weighted* pairs) {
  if (rows.scales == nullptr || rows.combiner == Combiner::kSum) {
    return (weights == nullptr || AreFinite(weights, rows.end - rows.begin)) &&
           PairRowsOf<Combiner::kSum>(rows, weights, pairs);
  }
  return rows.combiner == Combiner::kMean ? PairRowsOf<Combiner::kMean>(rows, weights, pairs)
                                          : PairRowsOf<Combiner::kSqrtn>(rows, weights, pairs);
}

void PairUp(const uint32_t* __restrict samples, const float* __restrict weights, uint32_t count,
            Weighted* __restrict pairs) {
  for (size_t i = 0; i < count; ++i) pairs[i] = {samples[i], weights[i]};
}
