// Carries weights and scales past the sort, which moves only positions or samples. See all.h.

// Lists the items that repeat the one before them, and returns the list's end.
uint32_t* FindRepeats(const uint32_t* items, size_t count, uint32_t* repeats) {
  constexpr size_t kTogether = 4;  // So that the loads need not wait to see where a store goes.
  uint32_t* end = repeats;
  Lanes place = All(1);
  for (size_t i = 1; i < count;) {
    uint32_t found[kTogether];
    for (uint32_t& bits : found)
      bits = EqualBits(Load(items + i), Load(items + i - 1)), i += kLanes;
    for (const uint32_t bits : found)
      end = AppendPlaces(end, place, bits), place += uint32_t{kLanes};
  }
  while (end != repeats && end[-1] >= count) --end;
  return end;
}

// Gives each item that repeats the one before it the weight of all up to it, summed in double.
void AddRepeats(const uint32_t* repeats, const uint32_t* end, float* weights) {
  // The total stays in a vector, so that neither a branch nor memory lies between two additions.
  using Masks = Vector<2, int64_t>;
  using Doubles = Vector<2, double>;
  static constexpr Masks kChoices[] = {{0, 0}, {-1, -1}};
  Doubles total = {};
  for (size_t next = 0; repeats != end; next = *repeats++ + 1) {
    const size_t i = *repeats, starts = i != next;
    const Doubles first = {weights[i - starts]};
    total = Doubles((Masks(first) & kChoices[starts]) | (Masks(total) & ~kChoices[starts]));
    total += Doubles{weights[i]};
    weights[i] = total[0];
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
  uint32_t* const repeats = scratch.other_entries.counts;
  AddRepeats(repeats, FindRepeats(items, count, repeats), weights);
}

// Multiplies each gain by its sample's scale, or with weights divides it.
__attribute__((noinline)) void ScaleGains(const Sorting& sorting, uint32_t* items, size_t count,
                                          float* gains) {
  const float* const scales = sorting.scales + sorting.first_sample;
  const uint32_t low_mask = (1u << sorting.low_bits) - 1;
  const bool divide = sorting.pairs != nullptr;
  constexpr size_t kWidth = std::min(kLanes, size_t{8});
  Store(items + count, All(items[0]));  // So that the last lanes have a scale.
  for (size_t i = 0; i < count; i += kWidth) {
    const auto by = Gather<float>(scales, items + i, low_mask, std::make_index_sequence<kWidth>());
    const auto loaded = Load<Vector<kWidth, float>>(gains + i);
    Store(gains + i, divide ? loaded / by : loaded * by);
  }
}
