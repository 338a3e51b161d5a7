// The sort. See all.h.
//
// One counting pass scatters the ids into buckets by their keys' top bits. An item then needs only
// the other bits, so it fits one lane together with its sample. The pass is stable, so a small
// table is already sorted. Otherwise neighbouring buckets go through a network, as many as fit it
// at a time. A bucket that is too large mostly holds one common id, whose items are in order as
// they stand.

// The sorted items wait for the merge until there are this many, which the first-level cache holds.
constexpr size_t kMergeAfter = 1024;
constexpr uint32_t kMostSplits = 40;

class Sorter {
 public:
  Sorter(const Sorting& sorting, const ItemFormat& format, const Scratch& scratch,
         const Entries& entries)
      : merger_(sorting, format, scratch, entries),
        scratch_(scratch),
        low_bits_(format.low_bits),
        first_low_(format.first_low) {}

  uint32_t Run(uint32_t* keys, uint32_t* lows, size_t count, uint32_t key_bits,
               uint32_t first_key) {
    if (AreEqual(keys, count)) {
      for (size_t i = 0; i < count; i += kLanes)
        Store(scratch_.spare[0] + i, Load(lows + i) - first_low_);
      merger_.Add(scratch_.spare[0], count, first_key + keys[0]);
    } else if (key_bits + low_bits_ > 32 + kMaxDigitBits) {
      SortWide(keys, lows, count, key_bits, first_key);
    } else {
      Sort(keys, lows, count, key_bits, first_key);
    }
    return merger_.size();
  }

 private:
  // A constant feature would be the slowest for the counters.
  static bool AreEqual(const uint32_t* keys, size_t count) {
    for (size_t i = 0; i < count; i += kLanes) {
      if (~EqualBits(Load(keys + i), All(keys[0])) & FirstBits(count - i)) return false;
    }
    return true;
  }

  // Turns the lows into items.
  void Pack(const uint32_t* keys, uint32_t* lows, size_t count) const {
    const uint32_t low_bits = low_bits_, first_low = first_low_;
    const Lanes after = Load(lows + count);
    for (size_t i = 0; i < count; i += kLanes) {
      Store(lows + i, Load(keys + i) << low_bits | (Load(lows + i) - first_low));
    }
    Store(lows + count, after);
  }

  template <bool kPack>
  const uint16_t* DigitsOf(const uint32_t* keys, uint32_t* lows, size_t count, uint32_t shift,
                           uint32_t bits) const {
    auto* const digits = reinterpret_cast<uint16_t*>(scratch_.spare[1]);
    CountDigits<kPack>(keys, lows, count, {low_bits_, first_low_, shift, bits}, digits,
                       scratch_.counters);
    return digits;
  }

  // For keys and samples that are too wide even after the pass. It sorts by the top bits first.
  void SortWide(uint32_t* keys, uint32_t* lows, size_t count, uint32_t key_bits,
                uint32_t first_key) {
    constexpr uint32_t kPasses = 3;
    const uint32_t rest = 32 - low_bits_, bits = (key_bits - rest + kPasses - 1) / kPasses;
    uint32_t *to_keys = scratch_.other_entries.keys, *to_lows = scratch_.other_entries.samples;
    for (uint32_t pass = 0; pass < kPasses; ++pass) {
      const uint32_t shift = rest + pass * bits;
      for (const auto& [from, to] : {std::pair{lows, to_lows}, std::pair{keys, to_keys}}) {
        Scatter(DigitsOf<false>(keys, lows, count, shift, bits), from, count, scratch_.counters,
                to);
      }
      std::swap(keys, to_keys), std::swap(lows, to_lows);
    }
    // After an odd number of passes, the ids are out of the entries' way.
    for (size_t begin = 0, end = 0; begin < count; begin = end) {
      const uint32_t top = keys[begin] >> rest << rest;
      for (; end < count && (keys[end] ^ top) >> rest == 0; ++end) keys[end] -= top;
      Sort(keys + begin, lows + begin, end - begin, rest, first_key + top);
    }
  }

  void Sort(const uint32_t* keys, uint32_t* lows, size_t count, uint32_t key_bits,
            uint32_t first_key) {
    const uint32_t kept_bits = std::min(key_bits, 32 - low_bits_);
    uint32_t *const items = scratch_.spare[0], *const sorted = scratch_.spare[1];
    const uint32_t digit_bits = std::max(DigitBits(count, key_bits), key_bits - kept_bits);
    if (digit_bits == 0) {
      Pack(keys, lows, count);
      SortBucket(lows, count, sorted);
      return merger_.Add(sorted, count, first_key);
    }
    const uint32_t shift = key_bits - digit_bits;
    Scatter(DigitsOf<true>(keys, lows, count, shift, digit_bits), lows, count, scratch_.counters,
            items);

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
  static uint32_t DigitBits(size_t count, uint32_t key_bits) {
    // A few keys would make each count wait for the last.
    if (count <= 2 * kMostNetwork || key_bits <= 2) return 0;
    if (key_bits <= std::min(BitWidth(count - 1) + 1, 12u)) return key_bits;
    return std::min({BitWidth((count - 1) / (kMostNetwork / 8)), 11u, key_bits});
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
    const auto sort_out = [&](size_t i, uint32_t live) __attribute__((always_inline)) {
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

  Merger merger_;
  const Scratch& scratch_;
  const uint32_t low_bits_, first_low_;
};

uint32_t SortAndMerge(const Sorting& sorting, const Scratch& scratch, const Entries& entries) {
  if (sorting.count == 0) return 0;
  const uint32_t first = entries.samples[0], last = entries.samples[sorting.count - 1];
  ItemFormat format = {BitWidth(last - first), first, first};
  if (sorting.pairs != nullptr) {
    format.first_sample = sorting.pairs[first].sample;
    format.low_bits =
        std::max(format.low_bits, BitWidth(sorting.pairs[last].sample - format.first_sample));
  }
  return Sorter(sorting, format, scratch, entries)
      .Run(entries.keys, entries.samples, sorting.count, sorting.key_bits, sorting.first_key);
}
