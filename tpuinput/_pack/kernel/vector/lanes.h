// Small operations on vectors of any width. See all.h.

template <typename V>
constexpr size_t kLanesOf = sizeof(V) / sizeof(uint32_t);
template <typename V>
using EachLane = std::make_index_sequence<kLanesOf<V>>;
template <typename V>
using SignedOf = Vector<kLanesOf<V>, int32_t>;

constexpr uint32_t kEveryLane = (1u << kLanes) - 1;

template <typename V = Lanes>
TPUINPUT_INLINE V Load(const void* from) {
  V lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

template <typename V>
TPUINPUT_INLINE void Store(void* to, V lanes) {
  std::memcpy(to, &lanes, sizeof lanes);
}

template <typename V = Lanes>
TPUINPUT_INLINE V All(uint32_t value) {
  return V{} + value;
}

template <typename V = Lanes>
TPUINPUT_INLINE V Iota() {
  static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Load<V>(kNumbers);
}

// The bits of the first `count` lanes, or of all.
TPUINPUT_INLINE uint32_t FirstBits(size_t count) {
  return (1u << std::min(count, size_t{kLanes})) - 1;
}

// Stores the chosen lanes at `to`, and returns the place after them.
TPUINPUT_INLINE uint32_t* Append(uint32_t* to, Lanes lanes, uint32_t bits) {
  Store(to, Compressed(lanes, bits));
  return to + CountBits(bits);
}

// Stores the chosen lanes' numbers, which count from `first`, and returns the place after them.
TPUINPUT_INLINE uint32_t* AppendPlaces(uint32_t* to, Lanes first, uint32_t bits) {
  Store(to, PlacesOf(bits) + first);
  return to + CountBits(bits);
}

// Copies whole vectors, and so up to one more than `count` values.
TPUINPUT_INLINE void CopyOver(const uint32_t* from, size_t count, uint32_t* to) {
  for (size_t i = 0; i < count; i += kLanes) Store(to + i, Load(from + i));
}

// The lanes of `b` are numbered on from those of `a`.
template <size_t... kLane, typename V>
TPUINPUT_INLINE V Shuffled(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, Vector<kLanesOf<V>>{kLane...});
#endif
}

// Lane i of the result is lane `i ^ kFlipA` of `a` or, where i has the bit `kFromB`, lane
// `i ^ kFlipB` of `b`.
template <size_t kFromB, size_t kFlipA, size_t kFlipB, typename V, size_t... kLane>
TPUINPUT_INLINE V Mix(V a, V b, std::index_sequence<kLane...>) {
  return Shuffled<(kLane & kFromB ? kLanesOf<V> + (kLane ^ kFlipB) : kLane ^ kFlipA)...>(a, b);
}

template <size_t kBits, typename V>
TPUINPUT_INLINE V Flipped(V lanes) {
  return Mix<0, kBits, 0>(lanes, lanes, EachLane<V>());
}

template <size_t kFromB, typename V>
TPUINPUT_INLINE V Blend(V a, V b) {
  return Mix<kFromB, 0, 0>(a, b, EachLane<V>());
}

// Lane i of the result is lane kFirst + i * kStride, of `a` and then `b`.
template <size_t kFirst, size_t kStride, size_t... kLane>
TPUINPUT_INLINE Lanes Strided(Lanes a, Lanes b, std::index_sequence<kLane...>) {
  return Shuffled<(kFirst + kLane * kStride)...>(a, b);
}

template <size_t kFirst>
TPUINPUT_INLINE Lanes EveryOther(Lanes a, Lanes b) {
  return Strided<kFirst, 2>(a, b, EachLane<Lanes>());
}

// The last lane of `before`, and then all but the last of `lanes`.
TPUINPUT_INLINE Lanes Preceded(Lanes before, Lanes lanes) {
  return Strided<kLanes - 1, 1>(before, lanes, EachLane<Lanes>());
}

template <typename V>
TPUINPUT_INLINE V Min(V a, V b) {
  return a < b ? a : b;
}

template <typename V>
TPUINPUT_INLINE V Max(V a, V b) {
  return a < b ? b : a;
}
