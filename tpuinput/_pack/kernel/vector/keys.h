// The loops before the sort: from ids and rows to keys and samples. See all.h.

constexpr size_t kChunk = 128;

// The input comes from main memory, and the CPU's own prefetcher stops at each page.
template <typename T>
TPUINPUT_INLINE void FetchAhead(const T* chunk) {
  for (size_t byte = 0; byte < kChunk * sizeof(T); byte += 64) {
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(chunk) + 2048 + byte));
  }
}

template <typename Id>
bool MakeKeys(const Id* __restrict ids, uint32_t count, const KeyRule& given,
              uint32_t* __restrict keys) {
  const KeyRule rule = given;
  const uint32_t owner_mask = (1u << rule.format.shard_bits) - 1;
  uint32_t unclean = 0;
  for (size_t start = 0; start < count; start += kChunk) {
    FetchAhead(ids + start);
    const size_t end = std::min<size_t>(count, start + kChunk);
    for (size_t i = start; i < end; ++i) {
      const Id whole = ids[i];
      const auto id = static_cast<uint32_t>(whole);
      if constexpr (sizeof(Id) == 8) unclean |= static_cast<uint32_t>(whole >> 32);
      unclean |=
          -static_cast<uint32_t>(id >= rule.limit) | -static_cast<uint32_t>(id == rule.padding);
      keys[i] = ((id + rule.rotation) & owner_mask) << rule.format.local_bits |
                ((id >> rule.format.shard_bits) + rule.row_offset);
    }
  }
  return unclean == 0;
}

bool AllFinite(const float* values, uint64_t count) { return AreFinite(values, count); }

bool CopyWeights(const float* __restrict from, uint32_t count, float* __restrict to) {
  uint32_t most = 0;
  for (size_t start = 0; start < count; start += kChunk) {
    FetchAhead(from + start);
    for (size_t i = start, end = std::min<size_t>(count, start + kChunk); i < end; ++i) {
      const auto bits = Load<uint32_t>(from + i);
      Store(to + i, bits);
      most = Max(most, bits & kExponent);
    }
  }
  return most != kExponent;
}

// Writes whole blocks, into the slack or what the next row overwrites, to spare a branch an id.
template <size_t kBlock>
TPUINPUT_INLINE void Repeat(uint32_t* to, size_t count, uint32_t value) {
  size_t done = 0;
  do {
    for (size_t i = 0; i < kBlock; i += kLanes) Store(to + done + i, All(value));
  } while ((done += kBlock) < count);
}

bool NumberRows(const Rows& given) {
  const Rows rows = given;
  if (rows.offsets == nullptr && rows.weights == nullptr) {
    const size_t width = rows.width;
    if (width > rows.max_length) return false;
    if (width == 1) {
      for (uint32_t row = 0; row < rows.count; row += kLanes) {
        Store(rows.samples + row, Iota() + (rows.first_sample + row));
      }
    } else {
      for (uint32_t row = 0; row < rows.count; ++row) {
        Repeat<kLanes>(rows.samples + row * width, width, rows.first_sample + row);
      }
    }
    if (rows.scales != nullptr) std::fill_n(rows.scales, rows.count, ScaleOf(rows.combiner, width));
    return true;
  }
  uint64_t begin = rows.begin, end;
  for (uint32_t row = 0; row < rows.count; ++row, begin = end) {
    // Each offset is read once, so a caller that changes them meanwhile cannot lead us astray.
    end = rows.offsets != nullptr ? rows.offsets[row + 1] : begin + rows.width;
    if (end < begin || end > rows.end || end - begin > rows.max_length) return false;
    const size_t at = begin - rows.begin, length = end - begin;
    Repeat<32>(rows.samples + at, length, rows.first_sample + row);
    if (rows.scales == nullptr) continue;
    rows.scales[row] = rows.weights != nullptr ? DivisorOf(rows.combiner, rows.weights + at, length)
                                               : static_cast<float>(ScaleOf(rows.combiner, length));
  }
  return begin == rows.end;
}

uint32_t KeepKeys(uint32_t* keys, uint32_t* lows, uint32_t count, uint32_t first, uint32_t last) {
  size_t kept = 0;
  for (size_t i = 0; i < count; i += kLanes) {
    const Lanes loaded = Load(keys + i);
    const uint32_t outside = GreaterBits(All(first), loaded) | GreaterBits(loaded, All(last));
    const uint32_t bits = ~outside & FirstBits(count - i);
    Append(lows + kept, Load(lows + i), bits);
    kept = Append(keys + kept, loaded - first, bits) - keys;
  }
  return kept;
}
