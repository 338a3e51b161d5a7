#include "derived.h"

#include <algorithm>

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
                  uint64_t num_buckets, int32_t* out) {
  for (int64_t at = feature->start(row), end = feature->start(row + 1); at < end; ++at) {
    const uint64_t next = Combine(hash, feature->ids[at]);
    if (feature == last) {
      *out++ = static_cast<int32_t>(next % num_buckets);
    } else {
      out = WriteRow(feature + 1, last, row, next, num_buckets, out);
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

Crossed Cross(const std::vector<Feature>& features, size_t rows, int32_t num_buckets,
              int32_t max_length) {
  Crossed crossed{{}, std::vector<int64_t>(rows + 1, 1), {}};
  int64_t* ends = crossed.offsets.data() + 1;  // At first each row's length.
  const int64_t past = int64_t{max_length} + 1;
  for (const Feature& feature : features) {
    for (size_t row = 0; feature.offsets && row < rows; ++row) {
      const int64_t length = feature.offsets[row + 1] - feature.offsets[row];
      ends[row] = std::min(ends[row] * std::min(length, past), past);
    }
  }
  int64_t total = ends[-1] = 0;
  for (size_t row = 0; row < rows; ++row) {
    if (ends[row] == past) crossed.too_long.push_back(static_cast<int64_t>(row));
    ends[row] = total += ends[row] == past ? 0 : ends[row];
  }
  crossed.ids.resize(total);

  // Most rows have one combination. They are hashed a feature at a time, so that
  // the multiplications of many rows overlap.
  constexpr size_t kRun = 256;
  for (size_t first = 0; first < rows; first += kRun) {
    size_t singles[kRun], count = 0;
    for (size_t row = first; row < std::min(first + kRun, rows); ++row) {
      const int64_t start = crossed.offsets[row];
      singles[count] = row;
      count += ends[row] - start == 1;
      if (ends[row] - start > 1)
        WriteRow(&features.front(), &features.back(), row, kHashKey, num_buckets,
                 &crossed.ids[start]);
    }
    uint64_t hashes[kRun];
    std::fill_n(hashes, count, kHashKey);
    for (const Feature& feature : features) {
      for (size_t i = 0; i < count; ++i)
        hashes[i] = Combine(hashes[i], feature.ids[feature.start(singles[i])]);
    }
    for (size_t i = 0; i < count; ++i)
      crossed.ids[crossed.offsets[singles[i]]] = static_cast<int32_t>(hashes[i] % num_buckets);
  }
  return crossed;
}

}  // namespace tpuinput::derived
