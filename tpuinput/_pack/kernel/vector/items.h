// From ids to items, in one pass that also checks them and counts their digits. See all.h.

// An item is a key's last bits above its low. Its digit is the key's bits from `shift` on.
struct Packing {
  uint32_t low_bits, first_low;
  uint32_t shift, digit_bits;
};

// Gives i / width for each i in turn, with no division after the first.
class Quotients {
 public:
  TPUINPUT_INLINE Quotients(uint32_t first, uint32_t width) : width_(width) {
    using Floats = Vector<kLanes, float>;
    const Floats places = __builtin_convertvector(SignedOf<Lanes>(Iota()), Floats);
    const auto whole = Lanes(__builtin_convertvector(places / float(width), SignedOf<Lanes>));
    quotients_ = whole + first;
    remainders_ = Iota() - whole * width;
    step_ = uint32_t{kLanes} / width, rest_ = uint32_t{kLanes} % width;
  }

  TPUINPUT_INLINE Lanes Next() {
    const Lanes result = quotients_, sums = remainders_ + rest_;
    remainders_ = Min(sums, sums - width_);
    quotients_ += step_ + 1 - ((sums - width_) >> 31);
    return result;
  }

 private:
  Lanes quotients_, remainders_;
  uint32_t width_, step_, rest_;
};

// With `kCount` it also writes each id's digit, and adds it to `counts`. The vectors' work, and the
// wait for the ids, then hide behind the counters'. Returns false if an id is outside its table.
template <typename Id, bool kCount>
__attribute__((noinline)) bool MakeItemsFrom(const Source& given, const Packing& packing,
                                             uint32_t* items, uint16_t* digits, uint32_t* counts) {
  constexpr size_t kPair = 2 * kLanes, kLag = 2 * kPair;  // So that the digits have been stored.
  constexpr size_t kChunk = 128;
  const Source source = given;
  const Packing how = packing;
  const uint32_t digit_mask = (1u << how.digit_bits) - 1;
  Quotients quotients(source.first_low - how.first_low, source.width);
  size_t counted = 0;
  for (size_t i = 0; i < source.count;) {
    const size_t size = std::min(kChunk, source.count - i);
    const Id* ids = static_cast<const Id*>(source.ids) + i;
    FetchAhead<kChunk>(ids);
    Id last_chunk[kChunk];  // The input has no slack.
    if (size % kPair != 0) {
      std::fill_n(last_chunk + size / kPair * kPair, kPair, 0);
      ids = static_cast<const Id*>(std::memcpy(last_chunk, ids, size * sizeof(Id)));
    }
    Lanes most = {};
    for (const size_t end = i + size; i < end;) {
      Lanes found[2];
#pragma GCC unroll 2
      for (size_t j = 0; j < 2; ++j, i += kLanes, ids += kLanes) {
        const Lanes id = LoadIds(ids);
        const Lanes key = KeysOf(id, source.rule);
        const Lanes low = source.lows ? Load(source.lows + i) - how.first_low : quotients.Next();
        Store(items + i, key << how.low_bits | low);
        found[j] = key >> how.shift & digit_mask;
        most = Max(most, id);
      }
      if (!kCount) continue;
      Store(digits + i - kPair, Narrowed(found[0], found[1]));
      if (i <= kLag) continue;
#pragma GCC unroll 4
      for (size_t j = 0; j < kPair; j += 8, counted += 8) {
        ForEightDigits(digits, counted, [=](size_t digit, size_t) { ++counts[digit]; });
      }
    }
    if (!AreBelow(most, source.rule.limit)) return false;
  }
  for (; kCount && counted < source.count; ++counted) ++counts[digits[counted]];
  return true;
}

// Joins the sources' items. Unless there are no digits, it sets `starts[d]` to how many are less
// than d. Returns false if an id is outside its table.
bool MakeItems(const Source* sources, size_t num_sources, const Packing& how, uint32_t* items,
               uint16_t* digits, uint32_t* starts) {
  const size_t buckets = how.digit_bits == 0 ? 0 : size_t{1} << how.digit_bits;
  for (size_t i = 0; i < buckets; i += kLanes) Store(starts + i, Lanes{});
  for (const Source* source = sources; source != sources + num_sources; ++source) {
    const auto narrow = buckets ? MakeItemsFrom<uint32_t, true> : MakeItemsFrom<uint32_t, false>;
    const auto wide = buckets ? MakeItemsFrom<uint64_t, true> : MakeItemsFrom<uint64_t, false>;
    if (!(source->narrow ? narrow : wide)(*source, how, items, digits, starts)) return false;
    items += source->count, digits += source->count;
  }
  ExclusiveScan(starts, buckets);
  return true;
}
