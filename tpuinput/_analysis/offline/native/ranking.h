// Orders the words of a vocabulary.

#pragma once

#include "column.h"

namespace tpuinput::cells {

// Returns the words whose count is at least `min_count`: commonest first, and equal ones by bytes.
std::vector<int32_t> RankWords(const Column& words, const int64_t* counts, int64_t min_count);

// Gives each value, in the order of `counts`, an id from `first_id` on: the next one on the least
// loaded shard that has one left. Id i is on shard i % loads.size().
std::vector<int32_t> BalanceIds(const int64_t* counts, int64_t size, int64_t first_id,
                                const std::vector<int64_t>& loads);

}  // namespace tpuinput::cells
