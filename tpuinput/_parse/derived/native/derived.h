// The ids of buckets and of crosses.

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tpuinput::derived {

// Returns for each value how many of the boundaries, which never fall, are at most that value.
std::vector<int32_t> Buckets(const float* values, size_t size,
                             const std::vector<float>& boundaries);

struct Feature {
  const int32_t* ids;
  const int64_t* offsets;  // Row i is ids[offsets[i], offsets[i + 1]). Null for one id a row.

  int64_t start(size_t row) const { return offsets ? offsets[row] : static_cast<int64_t>(row); }
};

struct Crossed {
  std::vector<int32_t> ids;
  std::vector<int64_t> offsets;
  std::vector<int64_t> too_long;  // The rows that pass `max_length`, and so are left empty.
};

// Returns the ids of tf.sparse.cross_hashed, with the last feature changing fastest.
Crossed Cross(const std::vector<Feature>& features, size_t rows, int32_t num_buckets,
              int32_t max_length);

}  // namespace tpuinput::derived
