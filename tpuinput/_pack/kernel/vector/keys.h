// From ids to keys, where the sort cannot read the ids itself. See all.h.

constexpr size_t kChunk = 128;

// The input comes from main memory, and the CPU's own prefetcher stops at each page.
template <size_t kCount, typename T>
TPUINPUT_INLINE void FetchAhead(const T* values) {
  for (size_t byte = 0; byte < kCount * sizeof(T); byte += 64) {
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(values) + 2048 + byte));
  }
}

template <typename Id>
bool MakeKeys(const Id* __restrict ids, uint32_t count, const KeyRule& given,
              uint32_t* __restrict keys) {
  const KeyRule rule = given;
  const uint32_t owner_mask = (1u << rule.format.shard_bits) - 1;
  uint32_t unclean = 0;
  for (size_t start = 0; start < count; start += kChunk) {
    FetchAhead<kChunk>(ids + start);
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
