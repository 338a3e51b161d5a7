// What `profile` counts of one feature's ids in one chunk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace tpuinput {

struct IdSummary {
  int32_t least = 0, most = 0;  // Both are 0 if there are no ids.
  // The two commonest ids of an evenly spaced sample, each with its count among all the ids. Of
  // ids that tie in the sample, the least comes first.
  std::vector<std::pair<int32_t, uint64_t>> common;
};

IdSummary Summarize(const int32_t* ids, size_t size);

// Adds 1 to loads[id % num_owners] for each id. The owners are a power of two.
void AddOwnerLoads(const int32_t* ids, size_t size, int64_t* loads, size_t num_owners);

}  // namespace tpuinput
