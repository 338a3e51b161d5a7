// The ids of buckets and of crosses.

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tpuinput::derived {

// Returns for each value how many of the boundaries, which never fall, are at most that value.
std::vector<int32_t> Buckets(const float* values, size_t size, const std::vector<float>& boundaries);

// Row i of a feature is ids[offsets[i], offsets[i + 1]).
struct Feature {
  const int32_t* ids;
  const int64_t* offsets;
};

// Returns the ids of tf.sparse.cross_hashed, with the last feature changing fastest. `offsets` cuts
// the result: each row has the product of the features' lengths, or 0 to be left out.
std::vector<int32_t> Cross(const std::vector<Feature>& features, const int64_t* offsets,
                           size_t rows, uint64_t num_buckets);

}  // namespace tpuinput::derived
