// Finds the partitions among sorted keys. See all.h.

// Key i is (items[i] >> low_bits) + first_key. Either first_key starts an owner's keys, or all the
// keys have its owner.
struct RunKeys {
  const uint32_t* items;
  uint32_t low_bits, first_key, local_bits;

  TPUINPUT_INLINE uint32_t OwnerAt(size_t i) const {
    return ((items[i] >> low_bits) + first_key) >> local_bits;
  }
  // The bits in which keys from i on differ from the next.
  TPUINPUT_INLINE Lanes ChangesAt(size_t i) const {
    return (Load(items + i + 1) ^ Load(items + i)) >> low_bits;
  }
};

// From this mean size on, searching for each run's end costs less than noting every change.
constexpr size_t kLeastSearchedRun = 256;

TPUINPUT_INLINE uint32_t FindLongRuns(const RunKeys keys, uint32_t count, uint32_t first_entry,
                                      Run* runs) {
  const uint32_t last_owner = keys.OwnerAt(count - 1);
  Run* run = runs;
  for (size_t begin = 0, last; begin < count; begin = last + 1) {
    const uint32_t owner = keys.OwnerAt(begin);
    last = owner == last_owner ? count - 1 : begin;
    for (size_t left = count - last; left > 1; left -= left / 2) {
      last += keys.OwnerAt(last + left / 2) == owner ? left / 2 : 0;
    }
    Lanes news = {}, sums = {};
    size_t i = begin;
    for (; i + kLanes <= last; i += kLanes) news += Min(keys.ChangesAt(i), All(1));
    AddHalves<1>(sums, news);  // Leaves the total in every lane of the latter.
    const uint32_t rest = CountBits(GreaterBits(keys.ChangesAt(i), Lanes{}) & FirstBits(last - i));
    *run++ = {owner, uint32_t(first_entry + begin), uint32_t(last + 1 - begin), 1 + news[0] + rest};
  }
  return run - runs;
}

TPUINPUT_INLINE uint32_t FindShortRuns(const RunKeys keys, uint32_t count, uint32_t first_entry,
                                       const Scratch& scratch, Run* runs) {
  // Where each run but the last ends. For each vector, the lanes with a new key, and the distinct
  // keys before it.
  uint32_t *const ends = scratch.spare[0], *const news = scratch.spare[1];
  uint32_t *const befores = scratch.spare[2], *next_end = ends;
  const Lanes most_local = All((1u << keys.local_bits) - 1);
  Lanes place = All(1);
  uint32_t unique = 1;
  const auto look = [&](size_t v, uint32_t live) TPUINPUT_INLINE_LAMBDA {
    const Lanes change = keys.ChangesAt(v * kLanes);
    befores[v] = unique;
    unique += CountBits(news[v] = GreaterBits(change, Lanes{}) & live);
    next_end = AppendPlaces(next_end, place, GreaterBits(change, most_local) & live);
    place += uint32_t{kLanes};
  };
  const size_t whole = (count - 1) / kLanes;
  for (size_t v = 0; v < whole; ++v) look(v, kEveryLane);
  look(whole, FirstBits((count - 1) % kLanes));

  const size_t last = next_end - ends;
  uint32_t begin = 0, before = 0;
  for (size_t i = 0; i < last; ++i) {
    const uint32_t end = ends[i], v = (end - 1) / kLanes;
    const uint32_t so_far = befores[v] + CountBits(news[v] & ((1u << (end - 1) % kLanes) - 1));
    runs[i].owner = keys.OwnerAt(begin), runs[i].begin = first_entry + begin;
    asm("" ::: "memory");  // Or GCC builds the run in a vector, which takes a third longer.
    runs[i].size = end - begin, runs[i].unique = so_far - before;
    begin = end, before = so_far;
  }
  runs[last] = {keys.OwnerAt(begin), first_entry + begin, count - begin, unique - before};
  return last + 1;
}

// There must be a key. The first is that of entry `first_entry`.
uint32_t FindRunsOf(const RunKeys& keys, uint32_t count, uint32_t first_entry,
                    const Scratch& scratch, Run* runs) {
  return count >= kLeastSearchedRun * (keys.OwnerAt(count - 1) - keys.OwnerAt(0))
             ? FindLongRuns(keys, count, first_entry, runs)
             : FindShortRuns(keys, count, first_entry, scratch, runs);
}

uint32_t FindRuns(const uint32_t* keys, uint32_t begin, uint32_t end, uint32_t local_bits,
                  const Scratch& scratch, Run* runs) {
  if (begin == end) return 0;
  return FindRunsOf({keys + begin, 0, 0, local_bits}, end - begin, begin, scratch, runs);
}
