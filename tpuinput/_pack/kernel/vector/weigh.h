// Carries weighted ids' weights and samples past the sort, which moves only positions. See all.h.

// An item is a key's last bits above `low_bits` of its low, which counts from `first_low`.
struct ItemFormat {
  uint32_t low_bits;
  uint32_t first_low;
  uint32_t first_sample;  // The same as first_low, unless the lows are positions.
};

void PairUp(uint32_t* __restrict samples, const float* __restrict weights, uint32_t count,
            Weighted* __restrict pairs) {
  for (size_t i = 0; i < count; ++i) {
    pairs[i].sample = samples[i];
    pairs[i].weight = Load<uint32_t>(weights + i);
    samples[i] = i;
  }
}

// Gives each item that repeats the one before it the weight of all up to it, summed in double.
TPUINPUT_INLINE void AddRepeats(const uint32_t* items, size_t count, uint32_t* repeats,
                                float* __restrict weights, double* __restrict totals) {
  uint32_t* end = repeats;
  Lanes place = All(1);
  for (size_t i = 1; i < count; i += kLanes, place += uint32_t{kLanes}) {
    end = AppendPlaces(end, place, EqualBits(Load(items + i), Load(items + i - 1)));
  }
  while (end != repeats && end[-1] >= count) --end;
  if (end == repeats) return;
  for (size_t i = 0; i < count; ++i) totals[i] = weights[i];
  for (; repeats != end; ++repeats) {
    const size_t i = *repeats;
    weights[i] = totals[i] += totals[i - 1];
  }
}

// Swaps each item's position for its sample, and leaves its weight in Scratch::spare[2].
void Weigh(const Weighted* all_pairs, const ItemFormat& format, const Scratch& scratch,
           uint32_t* items, size_t count) {
  const uint32_t low_mask = (1u << format.low_bits) - 1, first_sample = format.first_sample;
  const Weighted* const pairs = all_pairs + format.first_low;
  auto* const weights = reinterpret_cast<float*>(scratch.spare[2]);
  using Four = Vector<4>;
  using Floats = Vector<4, float>;
  const Four after = Load<Four>(items + count);
  Store(items + count, Four{});  // So that the last lanes gather from a place that exists.
  for (size_t i = 0; i < count; i += 4) {
    const auto pair = [&](size_t j) __attribute__((always_inline)) {
      return Load<double>(pairs + (items[i + j] & low_mask));
    };
    const auto a = Floats(Vector<2, double>{pair(0), pair(1)}),
               b = Floats(Vector<2, double>{pair(2), pair(3)});
    Store(weights + i, Shuffled<1, 3, 5, 7>(a, b));
    Store(items + i,
          (Load<Four>(items + i) & ~low_mask) | (Four(Shuffled<0, 2, 4, 6>(a, b)) - first_sample));
  }
  Store(items + count, after);
  AddRepeats(items, count, scratch.other_entries.counts, weights, scratch.totals);
}

template <bool kDivide>
TPUINPUT_INLINE void Scale(const uint32_t* samples, size_t count, const float* scales,
                           float* gains) {
  size_t i = 0;
  for (; i + 4 <= count; i += 4) {
    const Vector<4, float> loaded = Load<Vector<4, float>>(gains + i);
    const Vector<4, float> by = {scales[samples[i]], scales[samples[i + 1]], scales[samples[i + 2]],
                                 scales[samples[i + 3]]};
    Store(gains + i, kDivide ? loaded / by : loaded * by);
  }
  for (; i < count; ++i)
    gains[i] = kDivide ? gains[i] / scales[samples[i]] : gains[i] * scales[samples[i]];
}

void ScaleGains(const Entries& entries, uint32_t count, const float* scales, bool divide) {
  divide ? Scale<true>(entries.samples, count, scales, entries.gains)
         : Scale<false>(entries.samples, count, scales, entries.gains);
}
