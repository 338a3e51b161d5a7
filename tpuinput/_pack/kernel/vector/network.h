// Sorting networks, which have no branch to mispredict. See all.h.
//
// The items are a matrix with a vector for each row, and are ordered by column. Most exchanges are
// then between rows, and move nothing between lanes.

template <typename V>
TPUINPUT_INLINE void Exchange(V& low, V& high) {
  const V least = Min(low, high);
  high = Max(low, high);
  low = least;
}

// Batcher's odd-even merge of every `kStep`th row, whose two halves are sorted.
template <size_t kRows, size_t kStep, typename V>
TPUINPUT_INLINE void MergeOddEven(V* rows) {
  if constexpr (2 * kStep < kRows) {
    MergeOddEven<kRows, 2 * kStep>(rows);
    MergeOddEven<kRows, 2 * kStep>(rows + kStep);
#pragma GCC unroll 32
    for (size_t i = kStep; i < kRows - kStep; i += 2 * kStep) Exchange(rows[i], rows[i + kStep]);
  } else {
    Exchange(rows[0], rows[kStep]);
  }
}

template <size_t kRows, typename V>
TPUINPUT_INLINE void SortColumns(V* rows) {
  if constexpr (kRows > 1) {
    SortColumns<kRows / 2>(rows);
    SortColumns<kRows / 2>(rows + kRows / 2);
    MergeOddEven<kRows, 1>(rows);
  }
}

template <size_t kRows, typename V>
TPUINPUT_INLINE void SortBitonicColumns(V* rows) {
  if constexpr (kRows > 1) {
#pragma GCC unroll 32
    for (size_t i = 0; i < kRows / 2; ++i) Exchange(rows[i], rows[i + kRows / 2]);
    SortBitonicColumns<kRows / 2>(rows);
    SortBitonicColumns<kRows / 2>(rows + kRows / 2);
  }
}

// Ways to deal the values of two vectors so that each faces its partner in the other. `Place` says
// where a value then lies. Both count the second vector's lanes on from the first's.
template <size_t kWidth, size_t kApart>
struct Halves {  // Partners were `kApart` lanes apart. With 0, nothing moves.
  static constexpr size_t Place(size_t i) {
    return kApart == 0 || !(i & kApart) == !(i & kWidth) ? i : i ^ kApart ^ kWidth;
  }
};

template <size_t kWidth, size_t kColumns>
struct Mirrored {  // Partners were at opposite ends of 2 * kColumns lanes, one in each vector.
  static constexpr size_t Place(size_t i) {
    return (i & kColumns ? kWidth : 0) | (i & kWidth ? i ^ kWidth ^ (2 * kColumns - 1) : i);
  }
};

// Orders the lanes that are `kApart` apart, and then those that are nearer, in two vectors that
// are dealt as `From` says.
template <size_t kApart, typename From, typename V, size_t... kLane>
TPUINPUT_INLINE void OrderDealt(V& a, V& b, std::index_sequence<kLane...> lanes) {
  using To = Halves<kLanesOf<V>, kApart>;
  const V first = Shuffled<From::Place(To::Place(kLane))...>(a, b);
  b = Shuffled<From::Place(To::Place(kLane + kLanesOf<V>))...>(a, b);
  a = first;
  if constexpr (kApart != 0) {
    Exchange(a, b);
    OrderDealt<kApart / 2, To>(a, b, lanes);
  }
}

// Dealing takes half the comparisons, but only AVX-512 shuffles two vectors in one instruction.
constexpr bool kDeals = kLanes == 16;

// Orders the lanes that are `kApart` apart, and then those that are nearer, in each vector.
template <size_t kApart, typename V>
TPUINPUT_INLINE void OrderLanes(V& a, V& b) {
  if constexpr (kDeals) {
    OrderDealt<kApart, Halves<kLanesOf<V>, 0>>(a, b, EachLane<V>());
  } else if constexpr (kApart != 0) {
    const V partners[] = {Flipped<kApart>(a), Flipped<kApart>(b)};
    a = Blend<kApart>(Min(a, partners[0]), Max(a, partners[0]));
    b = Blend<kApart>(Min(b, partners[1]), Max(b, partners[1]));
    OrderLanes<kApart / 2>(a, b);
  }
}

// Bitonic merges, of runs of `kColumns` sorted columns and then of ever wider ones.
template <size_t kRows, size_t kColumns, typename V>
TPUINPUT_INLINE void MergeColumns(V* rows) {
  if constexpr (kColumns < kLanesOf<V>) {
    constexpr size_t kMirror = 2 * kColumns - 1;
#pragma GCC unroll 32
    for (size_t i = 0; i < kRows / 2; ++i) {
      V &top = rows[i], &bottom = rows[kRows - 1 - i];
      bottom = Flipped<kMirror>(bottom);
      Exchange(top, bottom);
      if constexpr (kDeals) {
        OrderDealt<kColumns / 2, Mirrored<kLanesOf<V>, kColumns>>(top, bottom, EachLane<V>());
      } else {
        const V low = top;
        top = Blend<kColumns>(low, bottom);
        bottom = Flipped<kMirror>(Blend<kColumns>(bottom, low));
        OrderLanes<kColumns / 2>(top, bottom);
      }
    }
    SortBitonicColumns<kRows>(rows);
    MergeColumns<kRows, 2 * kColumns>(rows);
  }
}

// Transposes a square, one bit of the index at a time.
template <size_t kBit, typename V>
TPUINPUT_INLINE void Transpose(V* rows) {
  if constexpr (kBit < kLanesOf<V>) {
#pragma GCC unroll 16
    for (size_t i = 0; i < kLanesOf<V>; ++i) {
      if (i & kBit) continue;
      const V a = rows[i], b = rows[i + kBit];
      rows[i] = Mix<kBit, 0, kBit>(a, b, EachLane<V>());
      rows[i + kBit] = Mix<kBit, kBit, 0>(a, b, EachLane<V>());
    }
    Transpose<2 * kBit>(rows);
  }
}

// The most columns that leave no fewer rows.
constexpr size_t ColumnsFor(size_t items) {
  return std::min(size_t{kLanes}, size_t{items >= 256 ? 16u : items >= 64 ? 8u : 4u});
}

// Sixteen rows are all the registers that AVX2 has. More were slower, with AVX-512 too.
constexpr size_t kLeastNetwork = 16, kMostNetwork = 16 * kLanes;
static_assert(kMostNetwork <= kSlack);

// Reads and writes `kItems` values, of which more than half must count, but for the least network.
template <size_t kItems>
__attribute__((noinline)) void SortNetwork(const uint32_t* from, uint32_t count, uint32_t* to) {
  constexpr size_t kColumns = ColumnsFor(kItems), kRows = kItems / kColumns;
  using V = Vector<kColumns>;
  V rows[kRows];
#pragma GCC unroll 32
  for (size_t i = 0; i < kRows; ++i) {
    rows[i] = Load<V>(from + i * kColumns);
    if (2 * i >= kRows || kItems == kLeastNetwork) {
      rows[i] |= V(SignedOf<V>(Iota<V>() + uint32_t(i * kColumns + 1)) > int32_t(count));
    }
  }
  SortColumns<kRows>(rows);
  MergeColumns<kRows, 1>(rows);
#pragma GCC unroll 8
  for (size_t first = 0; first < kRows; first += kColumns) {
    Transpose<1>(rows + first);
#pragma GCC unroll 16
    for (size_t i = 0; i < kColumns; ++i) Store(to + i * kRows + first, rows[first + i]);
  }
}

// Sorts up to `kItems` values into `to`, and may write that many.
template <size_t kItems = kMostNetwork>
TPUINPUT_INLINE void SortFew(const uint32_t* from, uint32_t count, uint32_t* to) {
  if constexpr (kItems > kLeastNetwork) {
    if (count <= kItems / 2) return SortFew<kItems / 2>(from, count, to);
  }
  SortNetwork<kItems>(from, count, to);
}

// Sorts a block of kMostNetwork values that rise and then fall, or the reverse.
__attribute__((noinline)) void SortBitonicBlock(uint32_t* block) {
  constexpr size_t kRows = kMostNetwork / kLanes;
  Lanes rows[kRows];
#pragma GCC unroll 16
  for (size_t i = 0; i < kRows; ++i) rows[i] = Load(block + i * kLanes);
  SortBitonicColumns<kRows>(rows);
#pragma GCC unroll 8
  for (size_t i = 0; i < kRows; i += 2) {
    OrderLanes<kLanes / 2>(rows[i], rows[i + 1]);
    Store(block + i * kLanes, rows[i]), Store(block + (i + 1) * kLanes, rows[i + 1]);
  }
}

// Merges the first `half` values with the rest. Each part is sorted and is whole blocks. Where the
// second is shorter, what it lacks counts as greater than all, and so would never move.
void MergeBlocks(uint32_t* values, size_t half, size_t count) {
  for (size_t i = 0; i < count - half; i += kLanes) {
    uint32_t *const left = values + half - kLanes - i, *const right = values + half + i;
    Lanes low = Load(left), high = Flipped<kLanes - 1>(Load(right));
    Exchange(low, high);
    Store(left, low), Store(right, Flipped<kLanes - 1>(high));
  }
  for (size_t apart = half / 2; apart >= kMostNetwork; apart /= 2) {
    for (size_t first = 0; first + apart < count; first += 2 * apart) {
      for (size_t i = first, end = std::min(first + apart, count - apart); i < end; i += kLanes) {
        Lanes low = Load(values + i), high = Load(values + i + apart);
        Exchange(low, high);
        Store(values + i, low), Store(values + i + apart, high);
      }
    }
  }
  for (size_t first = 0; first < count; first += kMostNetwork) SortBitonicBlock(values + first);
}

// Sorts any number of values into `to`, and may write up to the end of their last block.
void SortMany(const uint32_t* from, size_t count, uint32_t* to) {
  const size_t padded = (count + kMostNetwork - 1) / kMostNetwork * kMostNetwork;
  for (size_t first = 0; first < count; first += kMostNetwork) {
    SortFew(from + first, std::min(count - first, kMostNetwork), to + first);
  }
  if (count <= kMostNetwork) return;
  std::fill(to + count, to + padded, ~0u);
  for (size_t half = kMostNetwork; half < padded; half *= 2) {
    for (size_t first = 0; first + half < padded; first += 2 * half) {
      MergeBlocks(to + first, half, std::min(2 * half, padded - first));
    }
  }
}
