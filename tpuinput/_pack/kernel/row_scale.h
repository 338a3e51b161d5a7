// How a row's combiner makes its gains. It is inlined into each path, and gives all the same
// bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "loops.h"
#include "pack.h"

namespace tpuinput {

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

// In double, so that no finite float32 weights overflow or vanish. The last block is read whole and
// masked, as a loop over the leftovers would mispredict on every row.
template <bool kSquares>
TPUINPUT_INLINE double TotalOf(const float* weights, uint32_t length) {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Doubles = double __attribute__((vector_size(32)));
  static constexpr int32_t kLive[64] = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1,
                                        -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1,
                                        -1, -1, -1, -1, -1, -1, -1, -1, -1, -1};
  Doubles sums[2] = {};
  int64_t left = length;
  do {
    const int32_t* live = kLive + 32 - std::min<int64_t>(left, 32);
#pragma GCC unroll 8
    for (int32_t lane = 0; lane < 32; lane += 4, weights += 4) {
      Ints bits, mask;
      std::memcpy(&bits, weights, sizeof bits);
      std::memcpy(&mask, live + lane, sizeof mask);
      const Floats kept = Floats(bits & mask);
      const Doubles terms = {kept[0], kept[1], kept[2], kept[3]};
      sums[lane / 4 % 2] += kSquares ? terms * terms : terms;
    }
  } while ((left -= 32) > 0);
  sums[0] += sums[1];
  return (sums[0][0] + sums[0][2]) + (sums[0][1] + sums[0][3]);
}

TPUINPUT_INLINE double ScaleOf(Combiner combiner, uint64_t length) {
  if (combiner == Combiner::kSum || length <= 1) return 1;
  return 1 / (combiner == Combiner::kMean ? length : std::sqrt(length));
}

// The weights must lie in scratch memory, which may be read past their end. Where the total is 0,
// or near an end of float32, they are changed to their gains and the divisor is 1.
TPUINPUT_INLINE float DivisorOf(Combiner combiner, float* weights, size_t length) {
  if (combiner == Combiner::kSum) return 1;
  const double exact = combiner == Combiner::kMean ? TotalOf<false>(weights, length)
                                                   : std::sqrt(TotalOf<true>(weights, length));
  if (std::fabs(exact) < 1e18 && std::fabs(exact) > 1e-18) return exact;
  if (exact == 0) {
    std::fill_n(weights, length, 0);
  } else {
    for (size_t i = 0; i < length; ++i) weights[i] /= exact;
  }
  return 1;
}

}  // namespace tpuinput
