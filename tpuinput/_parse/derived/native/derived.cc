#include "derived.h"

#include <stdexcept>

namespace tpuinput::derived {
namespace {

constexpr uint64_t kHashKey = 0xdecafcaffe;  // The default of tf.sparse.cross_hashed.

// Gives the value of TensorFlow's FingerprintCat64.
uint64_t Combine(uint64_t hash, uint64_t id) {
  constexpr uint64_t kOdd = 0xc6a4a7935bd1e995;
  const auto mix = [](uint64_t bits) { return bits ^ bits >> 47; };
  return mix(mix((hash ^ kOdd ^ mix(id * kOdd) * kOdd) * kOdd) * kOdd);
}

// Writes each combination of a row's ids, from `feature` on. Returns the end of what it wrote.
int32_t* WriteRow(const Feature* feature, const Feature* last, size_t row, uint64_t hash,
                  uint64_t num_buckets, int32_t* out, const int32_t* end) {
  for (int64_t at = feature->offsets[row]; at < feature->offsets[row + 1]; ++at) {
    const uint64_t next = Combine(hash, feature->ids[at]);
    if (feature != last) {
      out = WriteRow(feature + 1, last, row, next, num_buckets, out, end);
    } else if (out < end) {
      *out++ = static_cast<int32_t>(next % num_buckets);
    } else {
      throw std::invalid_argument("The offsets do not fit the features.");
    }
  }
  return out;
}

}  // namespace

std::vector<int32_t> Buckets(const float* values, size_t size,
                             const std::vector<float>& boundaries) {
  std::vector<int32_t> buckets(size);
  // A binary search of all values in step, with no branch on the data.
  for (size_t left = boundaries.size(); left > 0; left /= 2) {
    const int32_t half = static_cast<int32_t>((left + 1) / 2);
    const float* probes = boundaries.data() + half - 1;
    for (size_t i = 0; i < size; ++i) buckets[i] += half * (probes[buckets[i]] <= values[i]);
  }
  return buckets;
}

std::vector<int32_t> Cross(const std::vector<Feature>& features, const int64_t* offsets,
                           size_t rows, uint64_t num_buckets) {
  std::vector<int32_t> ids(offsets[rows]);
  for (size_t row = 0; row < rows; ++row) {
    int32_t *start = ids.data() + offsets[row], *end = ids.data() + offsets[row + 1];
    if (start < end)
      WriteRow(&features.front(), &features.back(), row, kHashKey, num_buckets, start, end);
  }
  return ids;
}

}  // namespace tpuinput::derived
