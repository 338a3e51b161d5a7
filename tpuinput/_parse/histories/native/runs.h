// Copies and searches runs of events. A run is some consecutive events of one user.

#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace tpuinput::histories {

// Row i is items `starts[i]` up to `stops[i]` of part `parts[i]`.
struct Runs {
  const int64_t *parts, *starts, *stops;
  int64_t rows;
};

// Returns the items that `CopyRuns` writes, or -1 if a run lies outside its part or passes `width`.
int64_t CountItems(const std::vector<std::string_view>& parts, int64_t item_size, Runs runs,
                   int64_t width);

// With `width` 0 the rows follow each other. Otherwise zeros fill each one up to that width.
void CopyRuns(const std::vector<std::string_view>& parts, int64_t item_size, Runs runs,
              int64_t width, char* out);

// Returns for each row the place of its user's first event that is not before the row's time.
// `offsets` cuts `times` by user, and a user's times never fall.
std::vector<int64_t> FirstNotBefore(const int64_t* times, const int64_t* offsets,
                                    const int64_t* users, const int64_t* row_times, int64_t rows);

// It decides a user's shard. Prepared folders rely on it, so it never changes.
uint32_t HashOfKey(std::string_view key);

}  // namespace tpuinput::histories
