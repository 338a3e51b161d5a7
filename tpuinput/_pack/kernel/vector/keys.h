// From ids to keys. See all.h.

// The input comes from main memory, and the CPU's own prefetcher stops at each page.
template <size_t kCount, typename T>
TPUINPUT_INLINE void FetchAhead(const T* values) {
  for (size_t byte = 0; byte < kCount * sizeof(T); byte += 64) {
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(values) + 2048 + byte));
  }
}

// The compiler may repeat a plain load. If the caller changed the ids meanwhile, the one that was
// checked would not be the one that became a key.
TPUINPUT_INLINE Lanes LoadOnce(const void* from) {
  typedef uint32_t Unaligned __attribute__((vector_size(sizeof(Lanes)), aligned(4), may_alias));
  return *static_cast<const volatile Unaligned*>(from);
}

TPUINPUT_INLINE Lanes LoadIds(const uint32_t* ids) { return LoadOnce(ids); }

// An id that passes 32 bits becomes one that is past every table's end.
TPUINPUT_INLINE Lanes LoadIds(const uint64_t* ids) {
  const Lanes a = LoadOnce(ids), b = LoadOnce(ids + kLanes / 2);
  return EveryOther<0>(a, b) | Lanes(EveryOther<1>(a, b) != 0);
}

TPUINPUT_INLINE Lanes KeysOf(Lanes ids, const KeyRule& rule) {
  const uint32_t owner_mask = (1u << rule.format.shard_bits) - 1;
  return ((ids + rule.rotation) & owner_mask) << rule.format.local_bits |
         ((ids >> rule.format.shard_bits) + rule.row_offset);
}

TPUINPUT_INLINE bool AreBelow(Lanes ids, uint32_t limit) {
  return EqualBits(Max(ids, All(limit)), ids) == 0;
}

template <typename Id>
bool MakeKeys(const Id* ids, uint32_t count, const KeyRule& given, uint32_t* keys) {
  const KeyRule rule = given;
  Lanes most = {}, padded = {};
  const auto add = [&](const Id* from, size_t i) TPUINPUT_INLINE_LAMBDA {
    const Lanes id = LoadIds(from);
    Store(keys + i, KeysOf(id, rule));
    most = Max(most, id), padded |= Lanes(id == rule.padding);
  };
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    FetchAhead<kLanes>(ids + i);
    add(ids + i, i);
  }
  if (i < count) {
    Id last[kLanes];  // The input has no slack.
    std::fill(std::copy(ids + i, ids + count, last), last + kLanes, ids[i]);
    add(last, i);
  }
  return AreBelow(most | padded, rule.limit);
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
