// The sort. See all.h.
//
// One counting pass scatters the ids into buckets by their keys' top bits. An item then needs only
// the other bits, so it fits one lane together with its sample. The pass is stable, so a small
// table is already sorted. Otherwise neighbouring buckets go through a network, as many as fit it
// at a time. A bucket that is too large mostly holds one common id, whose items are in order as
// they stand. A few ids whose items lose no bits skip the pass.

// The sorted items wait for the merge until there are this many, which the first-level cache holds.
constexpr size_t kMergeAfter = 2048;
constexpr uint32_t kMostSplits = 40;
// Up to this many items, merging networks' results is quicker than the pass. Narrow vectors gain
// nothing from it.
constexpr size_t kMostMerged = (kLanes > 4 ? 4 : 1) * kMostNetwork;
// So few keys would make each count wait for the last. They are split instead.
constexpr uint32_t kFewKeyBits = 2;

class Sorter {
 public:
  Sorter(const Sorting& sorting, const Scratch& scratch, Merger& merger)
      : merger_(merger),
        scratch_(scratch),
        low_bits_(sorting.low_bits),
        first_low_(sorting.first_low) {}

  // Returns false, with no entry made, if an id is outside its table.
  bool Sort(const Source* sources, size_t num_sources, size_t count, uint32_t key_bits,
            uint32_t first_key) {
    const uint32_t kept_bits = std::min(key_bits, 32 - low_bits_);
    const uint32_t digit_bits = DigitBits(count, key_bits, kept_bits);
    const uint32_t shift = key_bits - digit_bits;
    // The items borrow the entries' arrays, so that a large task takes less of the cache.
    const Entries free = merger_.Free();
    auto* const items = reinterpret_cast<uint32_t*>(free.gains);
    if (!MakeItems(sources, num_sources, {low_bits_, first_low_, shift, digit_bits}, items,
                   Digits(), scratch_.counters)) {
      return false;
    }
    if (digit_bits != 0) {
      uint32_t* const buckets = free.keys + kMergeGap;
      Scatter(Digits(), items, count, scratch_.counters, buckets);
      SortBuckets(buckets, count, kept_bits, shift, first_key);
      return true;
    }
    uint32_t* const sorted = scratch_.spare[1];
    key_bits <= kFewKeyBits ? SortBucket(items, count, sorted) : SortMany(items, count, sorted);
    merger_.Add(sorted, count, first_key);
    return true;
  }

  // For keys and samples that are too wide even after the pass. It sorts by the top bits first.
  void SortWide(uint32_t* keys, uint32_t* lows, size_t count, uint32_t key_bits,
                uint32_t first_key) {
    constexpr uint32_t kPasses = 3;
    const uint32_t rest = 32 - low_bits_, bits = (key_bits - rest + kPasses - 1) / kPasses;
    uint32_t *to_keys = scratch_.other_entries.keys, *to_lows = scratch_.other_entries.samples;
    for (uint32_t pass = 0; pass < kPasses; ++pass) {
      const Source source = SourceOfKeys(keys, lows, count);
      for (const auto& [from, to] : {std::pair{lows, to_lows}, std::pair{keys, to_keys}}) {
        // Only the digits are wanted.
        MakeItems(&source, 1, {0, 0, rest + pass * bits, bits}, to, Digits(), scratch_.counters);
        Scatter(Digits(), from, count, scratch_.counters, to);
      }
      std::swap(keys, to_keys), std::swap(lows, to_lows);
    }
    // After an odd number of passes, the ids are out of the entries' way.
    for (size_t begin = 0, end = 0; begin < count; begin = end) {
      const uint32_t top = keys[begin] >> rest << rest;
      for (; end < count && (keys[end] ^ top) >> rest == 0; ++end) keys[end] -= top;
      const Source source = SourceOfKeys(keys + begin, lows + begin, end - begin);
      Sort(&source, 1, source.count, rest, first_key + top);
    }
  }

 private:
  uint16_t* Digits() const { return reinterpret_cast<uint16_t*>(scratch_.spare[1]); }

  // Sorts what the pass has scattered, and merges it.
  void SortBuckets(uint32_t* items, size_t count, uint32_t kept_bits, uint32_t shift,
                   uint32_t first_key) {
    uint32_t* const sorted = scratch_.spare[1];
    // The items of one segment agree in the bits that they have lost.
    const size_t buckets = size_t{1} << (kept_bits - shift);
    const uint32_t* ends = scratch_.counters;
    for (size_t begin = 0; begin < count; ends += buckets, first_key += 1u << kept_bits) {
      const size_t end = ends[buckets - 1];
      if (shift == 0) {
        merger_.Add(items + begin, end - begin, first_key);
        begin = end;
      }
      for (size_t waiting = 0; begin < end;) {
        size_t stop = end;
        if (end - begin > kMostNetwork) {
          const size_t bucket = items[begin + kMostNetwork] >> low_bits_ >> shift;
          stop = bucket > 0 && ends[bucket - 1] > begin ? ends[bucket - 1] : ends[bucket];
        }
        SortBucket(items + begin, stop - begin, sorted + waiting);
        waiting += stop - begin;
        if ((begin = stop) == end || waiting >= kMergeAfter) {
          merger_.Add(sorted, std::exchange(waiting, 0), first_key);
        }
      }
    }
  }

  // Enough buckets that about eight fill a network, or one for each key if that is not many more.
  // On Zen 3 and 4, the time hardly moves when any of these numbers is halved or doubled.
  static uint32_t DigitBits(size_t count, uint32_t key_bits, uint32_t kept_bits) {
    const uint32_t lost_bits = key_bits - kept_bits;
    if (count <= (lost_bits == 0 ? kMostMerged : 2 * kMostNetwork) || key_bits <= kFewKeyBits) {
      return lost_bits;
    }
    if (key_bits <= std::min(BitWidth(count - 1) + 1, 12u)) return key_bits;
    return std::max(lost_bits,
                    std::min({BitWidth((count - 1) / (kMostNetwork / 8)), 11u, key_bits}));
  }

  // Sorts items whose equal keys are in order already, by splitting them around one key at a time.
  void SortBucket(uint32_t* items, size_t count, uint32_t* to,
                  uint32_t splits_left = kMostSplits) const {
    for (; count > kMostNetwork; --splits_left) {
      if (splits_left == 0) {  // Only contrived ids split so badly.
        std::sort(to, std::copy_n(items, count, to));
        return;
      }
      if (splits_left == kMostSplits && SortAroundCommonKey(items, count, to)) return;
      const auto [less, equal] = Split(items, count, to);
      if (less > 0) SortBucket(items, less, to, splits_left - 1);
      CopyOver(items + less, equal, to + less);
      items += less + equal, to += less + equal, count -= less + equal;
    }
    if (count > 0) SortFew(items, count, to);
  }

  uint32_t MiddlingKey(const uint32_t* items, size_t count) const {
    const uint32_t a = items[count / 4], b = items[count / 2], c = items[count - count / 4];
    return std::max(std::min(a, b), std::min(std::max(a, b), c)) >> low_bits_;
  }

  // Returns false unless one network takes all but one key's items.
  bool SortAroundCommonKey(const uint32_t* items, size_t count, uint32_t* to) const {
    const uint32_t low_bits = low_bits_, key = MiddlingKey(items, count);
    uint32_t rest[kMostNetwork + kLanes], sorted[kMostNetwork + kLanes];
    uint32_t *const equals = scratch_.spare[2], *equal = equals, *other = rest;
    for (size_t i = 0; i < count; i += kLanes) {
      const Lanes loaded = Load(items + i);
      const uint32_t same = EqualBits(loaded >> low_bits, All(key)), live = FirstBits(count - i);
      equal = Append(equal, loaded, same & live);
      other = Append(other, loaded, ~same & live);
      if (other > rest + kMostNetwork) return false;
    }
    const size_t others = other - rest;
    SortFew(rest, others, sorted);
    size_t less = 0;
    for (size_t i = 0; i < others; i += kLanes) {
      Store(to + i, Load(sorted + i));
      less +=
          CountBits(GreaterBits(All(key), Load(sorted + i) >> low_bits) & FirstBits(others - i));
    }
    CopyOver(equals, count - others, to + less);
    CopyOver(sorted + less, others - less, to + less + (count - others));
    return true;
  }

  // Puts the items in three stable groups, around a middling key. Returns the first two's sizes.
  std::pair<size_t, size_t> Split(uint32_t* items, size_t count, uint32_t* equals) const {
    const uint32_t low_bits = low_bits_;
    const Lanes pivot = All(MiddlingKey(items, count)), after = Load(items + count);
    uint32_t* const greaters = scratch_.spare[2];
    uint32_t *less = items, *equal = equals, *greater = greaters;
    const auto sort_out = [&](size_t i, uint32_t live) TPUINPUT_INLINE_LAMBDA {
      const Lanes loaded = Load(items + i);
      const uint32_t below = GreaterBits(pivot, loaded >> low_bits) & live;
      const uint32_t above = GreaterBits(loaded >> low_bits, pivot) & live;
      less = Append(less, loaded, below);
      equal = Append(equal, loaded, live ^ below ^ above);
      greater = Append(greater, loaded, above);
    };
    size_t i = 0;
    for (; i + kLanes < count; i += kLanes) sort_out(i, kEveryLane);
    sort_out(i, FirstBits(count - i));
    CopyOver(equals, equal - equals, less);
    CopyOver(greaters, greater - greaters, less + (equal - equals));
    Store(items + count, after);
    return {less - items, equal - equals};
  }

  Merger& merger_;
  const Scratch& scratch_;
  const uint32_t low_bits_, first_low_;
};

// A constant feature would be the slowest for the counters.
bool AreEqual(const uint32_t* keys, size_t count) {
  for (size_t i = 0; i < count; i += kLanes) {
    if (~EqualBits(Load(keys + i), All(keys[0])) & FirstBits(count - i)) return false;
  }
  return true;
}

Sorted SortAndMerge(const Sorting& sorting, const Scratch& scratch, const Entries& entries,
                    Run* runs) {
  const uint32_t count = sorting.count, key_bits = sorting.key_bits, first_key = sorting.first_key;
  const bool equal = count == 0 || (sorting.sources == nullptr && AreEqual(entries.keys, count));
  const bool packed = !equal && sorting.local_bits + sorting.low_bits <= 32;
  Merger merger(sorting, packed, scratch, entries, runs);
  Sorter sorter(sorting, scratch, merger);
  if (equal) {
    uint32_t* const items = entries.samples;
    for (size_t i = 0; sorting.first_low != 0 && i < count; i += kLanes) {
      Store(items + i, Load(items + i) - sorting.first_low);
    }
    if (count != 0) merger.Add(items, count, first_key + entries.keys[0]);
  } else if (sorting.sources != nullptr) {
    if (!sorter.Sort(sorting.sources, sorting.num_sources, count, key_bits, first_key))
      return {false};
  } else if (FitsOnePass(sorting)) {
    const Source source = SourceOfKeys(entries.keys, entries.samples, count);
    sorter.Sort(&source, 1, count, key_bits, first_key);
  } else {
    sorter.SortWide(entries.keys, entries.samples, count, key_bits, first_key);
  }
  return merger.Result();
}
