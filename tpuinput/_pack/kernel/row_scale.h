// How a row's combiner makes its gains. It is inlined into each path, and gives all the same
// bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#include "loops.h"
#include "pack.h"

namespace tpuinput {

template <typename T, size_t kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};

template <size_t kCount, typename T = uint32_t>
using Vector = typename VectorOf<T, kCount>::Type;

inline constexpr uint32_t kExponent = 0x7F800000;  // All set in a float that is not finite.

TPUINPUT_INLINE bool AreFinite(const float* values, uint64_t count) {
  uint32_t bad = 0;
  for (uint64_t i = 0; i < count; ++i) {
    uint32_t bits;
    std::memcpy(&bits, values + i, sizeof bits);
    bad |= (bits & kExponent) == kExponent;
  }
  return bad == 0;
}

// Adds up a row's weights for its divisor. In double, so that no finite float32 weights overflow or
// vanish. There are always 8 sums, so the order is the same for any `kWidth` of them in a vector.
template <Combiner kCombiner, size_t kWidth>
class RowTotal {
 public:
  // Adds the first `count` of a block, or all. The rest is read too and masked, as a loop over the
  // leftovers would mispredict on every row.
  template <size_t kBlock>
  TPUINPUT_INLINE void Add(const float* block, size_t count) {
    const int32_t live = std::min(count, kBlock);
#pragma GCC unroll 16
    for (size_t i = 0; i < kBlock; i += kWidth) {
      AddVector(block, i, live, sums_[i % 8 / kWidth], std::make_index_sequence<kWidth>());
    }
  }

  TPUINPUT_INLINE double Divisor() const {
    const Vector<4, double> four = Vector<4, double>{Sum(0), Sum(1), Sum(2), Sum(3)} +
                                   Vector<4, double>{Sum(4), Sum(5), Sum(6), Sum(7)};
    const auto two = Vector<2, double>{four[0], four[1]} + Vector<2, double>{four[2], four[3]};
    return kCombiner == Combiner::kSqrtn ? std::sqrt(two[0] + two[1]) : two[0] + two[1];
  }

 private:
  using Doubles = Vector<kWidth, double>;

  template <size_t... kLane>
  static TPUINPUT_INLINE void AddVector(const float* block, int32_t first, int32_t live,
                                        Doubles& sums, std::index_sequence<kLane...>) {
    using Ints = Vector<kWidth, int32_t>;
    Ints bits;
    std::memcpy(&bits, block + first, sizeof bits);
    const auto kept = Vector<kWidth, float>(bits & (Ints{kLane...} + first < live));
    const Doubles terms = {kept[kLane]...};
    sums += kCombiner == Combiner::kSqrtn ? terms * terms : terms;
  }

  TPUINPUT_INLINE double Sum(size_t i) const { return sums_[i / kWidth][i % kWidth]; }

  Doubles sums_[8 / kWidth] = {};
};

TPUINPUT_INLINE double ScaleOf(Combiner combiner, uint64_t length) {
  if (combiner == Combiner::kSum || length <= 1) return 1;
  return 1 / (combiner == Combiner::kMean ? length : std::sqrt(length));
}

// Where the divisor is 0, or near an end of float32, the weights are changed to their gains and it
// becomes 1. They lie `kStride` floats apart.
template <size_t kStride>
TPUINPUT_INLINE float FloatDivisor(double exact, float* weights, size_t length) {
  if (std::fabs(exact) < 1e18 && std::fabs(exact) > 1e-18) return exact;
  for (size_t i = 0; i < length * kStride; i += kStride) {
    weights[i] = exact == 0 ? 0 : weights[i] / exact;
  }
  return 1;
}

// The weights must lie in scratch memory, which may be read past their end.
template <Combiner kCombiner>
TPUINPUT_INLINE float DivisorOf(float* weights, size_t length) {
  constexpr size_t kBlock = 16;
  RowTotal<kCombiner, 4> total;
  for (size_t i = 0; i < length; i += kBlock) total.template Add<kBlock>(weights + i, length - i);
  return FloatDivisor<1>(total.Divisor(), weights, length);
}

}  // namespace tpuinput
