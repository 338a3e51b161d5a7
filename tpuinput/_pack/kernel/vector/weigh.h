// Carries weights and scales past the sort, which moves only positions or samples. See all.h.

// Gives each entry of several items their total weight, summed in double. `repeats` lists the items
// that the next one repeats.
__attribute__((noinline)) void AddRepeats(const uint32_t* repeats, size_t count,
                                          const float* weights, float* gains) {
  // The total stays in a vector, so that neither a branch nor memory lies between two additions.
  using Masks = Vector<2, int64_t>;
  using Doubles = Vector<2, double>;
  static constexpr Masks kChoices[] = {{0, 0}, {-1, -1}};
  Doubles total = {};
  for (size_t done = 0, last_entry = SIZE_MAX; done < count; ++done) {
    const size_t i = repeats[done], entry = i - done;
    const Masks starts = kChoices[entry != std::exchange(last_entry, entry)];
    total = Doubles((Masks(Doubles{weights[i]}) & starts) | (Masks(total) & ~starts));
    total += Doubles{weights[i + 1]};
    gains[entry] = total[0];
  }
}

// Looks up the items' lows. The CPU's own gather is slower than these loads.
template <typename T, size_t... kLane>
TPUINPUT_INLINE Vector<sizeof...(kLane), T> Gather(const void* table, const uint32_t* items,
                                                   uint32_t low_mask,
                                                   std::index_sequence<kLane...>) {
  const T* const values = static_cast<const T*>(table);
  return Vector<sizeof...(kLane), T>{Load<T>(values + (items[kLane] & low_mask))...};
}

// Swaps each item's position for its sample, and leaves its weight in Scratch::spare[2].
__attribute__((noinline)) void Weigh(const Sorting& sorting, const Scratch& scratch,
                                     uint32_t* items, size_t count) {
  const uint32_t low_mask = (1u << sorting.low_bits) - 1, first_sample = sorting.first_sample;
  const Weighted* const pairs = sorting.pairs;
  auto* const weights = reinterpret_cast<float*>(scratch.spare[2]);
  const Lanes after = Load(items + count);
  Store(items + count, Lanes{});  // So that the last lanes gather from a place that exists.
  for (size_t i = 0; i < count; i += kLanes) {
    constexpr std::make_index_sequence<kLanes / 2> kHalf;
    const auto a = Lanes(Gather<double>(pairs, items + i, low_mask, kHalf));
    const auto b = Lanes(Gather<double>(pairs, items + i + kLanes / 2, low_mask, kHalf));
    Store(items + i, (Load(items + i) & ~low_mask) | (EveryOther<0>(a, b) - first_sample));
    Store(weights + i, EveryOther<1>(a, b));
  }
  Store(items + count, after);
}

// Multiplies each gain by its sample's scale, or with weights divides it. Returns whether all are
// then finite.
__attribute__((noinline)) bool ScaleGains(const Sorting& sorting, uint32_t* items, size_t count,
                                          float* gains) {
  const float* const scales = sorting.scales + sorting.first_sample;
  const uint32_t low_mask = (1u << sorting.low_bits) - 1;
  const bool divide = sorting.pairs != nullptr;
  constexpr size_t kWidth = std::min(kLanes, size_t{8});
  // The lanes past the end get a sample that has a scale, and a gain that stays finite.
  Store(items + count, All(items[0])), Store(gains + count, Lanes{});
  Vector<kWidth> most = {};
  for (size_t i = 0; i < count; i += kWidth) {
    const auto by = Gather<float>(scales, items + i, low_mask, std::make_index_sequence<kWidth>());
    const auto loaded = Load<Vector<kWidth, float>>(gains + i);
    const auto scaled = Vector<kWidth>(divide ? loaded / by : loaded * by);
    Store(gains + i, scaled);
    most = Max(most, scaled & kExponent);
  }
  return AreFinite(reinterpret_cast<const float*>(&most), kWidth);
}
