// From sorted items to entries and their runs. See all.h.

// The items may lie in the entries' own array, if they are at least this far ahead.
constexpr size_t kMergeGap = 16;

class Merger {
 public:
  // With `packed`, an entry keeps its item, which must then hold all of its local row.
  Merger(const Sorting& sorting, bool packed, const Scratch& scratch, const Entries& entries,
         Run* runs)
      : sorting_(sorting), packed_(packed), scratch_(scratch), entries_(entries), runs_(runs) {}

  // Where the next entry will be.
  Entries Free() const { return entries_.From(size_); }

  Sorted Result() const {
    const EntryFormat format = packed_ ? PackedFormat() : PlainFormat(sorting_.local_bits);
    return {true, finite_, size_, num_runs_, format};
  }

  // Appends the entries of items that hold all of their keys' ids. The keys count from `first_key`.
  void Add(uint32_t* items, size_t count, uint32_t first_key) {
    if (count == 0) return;
    const Entries to = Free();
    const bool weighted = sorting_.pairs != nullptr;
    if (weighted) Weigh(sorting_, scratch_, items, count);
    const size_t size = weighted ? Merge<true>(items, count) : Merge<false>(items, count);
    if (sorting_.scales != nullptr) {
      finite_ &= ScaleGains(sorting_, to.keys, size, to.gains);
    } else if (weighted) {
      finite_ &= AreFinite(to.gains, size);
    }
    AddRuns(to.keys, size, first_key);
    if (!packed_) Unpack(to, size, first_key);
    size_ += size;
  }

 private:
  EntryFormat PackedFormat() const {
    const uint32_t low_bits = sorting_.low_bits, row_mask = (1u << sorting_.local_bits) - 1;
    return {true, low_bits, row_mask, 0, (1u << low_bits) - 1, sorting_.first_sample};
  }

  // Keeps the last of each run of equal items, and returns their number.
  template <bool kWeighted>
  __attribute__((noinline)) size_t Merge(const uint32_t* items, size_t count) {
    const Entries to = Free();
    const auto* const weights = reinterpret_cast<float*>(scratch_.spare[2]);
    uint32_t* const merged = scratch_.spare[0];  // The items that are not kept.
    const float scale = sorting_.scale;
    size_t i = 0, size = 0;
    uint32_t pending = 0;  // The items before `i` that are in no entry yet.
    const auto keep = [&](uint32_t bits) TPUINPUT_INLINE_LAMBDA {
      const Lanes kept = Compressed(Load(items + i), bits);
      if constexpr (kWeighted) {
        Store(to.gains + size, Compressed(Load(weights + i), bits));
        Store(merged + (i - size), PlacesOf(bits ^ kEveryLane) + uint32_t(i));
      }
      if (!kWeighted || to.counts != nullptr) {
        const Lanes lasts = PlacesOf(bits);
        const Lanes counts = lasts - Preceded(All(~pending), lasts);
        pending = (bits == 0 ? pending : 0) + kLanes - (31 - __builtin_clz(2 * bits + 1));
        if (to.counts != nullptr) Store(to.counts + size, counts);
        using Floats = Vector<kLanes, float>;
        if constexpr (!kWeighted) {
          Store(to.gains + size, __builtin_convertvector(SignedOf<Lanes>(counts), Floats) * scale);
        }
      }
      Store(to.keys + size, kept);
      size += CountBits(bits), i += kLanes;
    };
    const auto repeats = [&]() TPUINPUT_INLINE_LAMBDA {
      return EqualBits(Load(items + i), Load(items + i + 1));
    };
    // Often no two are equal.
    for (; !kWeighted && i + kLanes < count && repeats() == 0; i += kLanes, size += kLanes) {
      Store(to.keys + size, Load(items + i));
      Store(to.gains + size, All(Load<uint32_t>(&scale)));
      if (to.counts != nullptr) Store(to.counts + size, All(1));
    }
    while (i + kLanes < count) keep(repeats() ^ kEveryLane);
    keep(FirstBits(count - i) & ~(repeats() & FirstBits(count - i - 1)));
    if constexpr (kWeighted) AddRepeats(merged, count - size, weights, to.gains);
    return size;
  }

  void AddRuns(const uint32_t* items, size_t count, uint32_t first_key) {
    // The first new run may continue the last old one, and then takes its place.
    const RunKeys keys = {items, sorting_.low_bits, first_key, sorting_.local_bits};
    const bool continues = num_runs_ != 0 && runs_[num_runs_ - 1].owner == keys.OwnerAt(0);
    Run* const first = runs_ + (num_runs_ -= continues);
    const Run before = continues ? *first : Run{};
    num_runs_ += FindRunsOf(keys, count, sorting_.first_entry + size_, scratch_, first);
    first->begin -= before.size, first->size += before.size, first->unique += before.unique;
  }

  void Unpack(const Entries to, size_t count, uint32_t first_key) const {
    const EntryFormat format = PackedFormat();
    for (size_t i = 0; i < count; i += kLanes) {
      const Lanes item = Load(to.keys + i);
      Store(to.keys + i, (item >> format.row_shift) + first_key);
      Store(to.samples + i, (item & format.sample_mask) + format.first_sample);
    }
  }

  const Sorting& sorting_;
  const bool packed_;
  const Scratch& scratch_;
  const Entries entries_;
  Run* const runs_;
  uint32_t size_ = 0, num_runs_ = 0;
  bool finite_ = true;
};
