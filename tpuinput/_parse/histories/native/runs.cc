#include "runs.h"

#include <algorithm>
#include <cstring>

namespace tpuinput::histories {

int64_t CountItems(const std::vector<std::string_view>& parts, int64_t item_size, Runs runs,
                   int64_t width) {
  int64_t items = 0;
  for (int64_t row = 0; row < runs.rows; ++row) {
    const int64_t start = runs.starts[row], stop = runs.stops[row];
    if (start != stop) {
      const uint64_t part = runs.parts[row];
      if (part >= parts.size() || start < 0 || start > stop) return -1;
      if (stop > static_cast<int64_t>(parts[part].size()) / item_size) return -1;
      if (width && stop - start > width) return -1;
    }
    items += width ? width : stop - start;
  }
  return items;
}

void CopyRuns(const std::vector<std::string_view>& parts, int64_t item_size, Runs runs,
              int64_t width, char* out) {
  constexpr int64_t kAhead = 8;  // Rows. Each lies at a random place, which no cache has.
  const auto first_byte = [&](int64_t row) {
    return parts[runs.parts[row]].data() + runs.starts[row] * item_size;
  };
  for (int64_t row = 0; row < runs.rows; ++row) {
    if (const int64_t later = row + kAhead;
        later < runs.rows && runs.starts[later] != runs.stops[later]) {
      __builtin_prefetch(first_byte(later));
    }
    const int64_t bytes = (runs.stops[row] - runs.starts[row]) * item_size;
    if (bytes) std::memcpy(out, first_byte(row), bytes);
    if (width) std::memset(out + bytes, 0, width * item_size - bytes);
    out += width ? width * item_size : bytes;
  }
}

std::vector<int64_t> FirstNotBefore(const int64_t* times, const int64_t* offsets,
                                    const int64_t* users, const int64_t* row_times, int64_t rows) {
  std::vector<int64_t> places(rows);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t *first = times + offsets[users[row]], *end = times + offsets[users[row] + 1];
    places[row] = std::lower_bound(first, end, row_times[row]) - times;
  }
  return places;
}

uint32_t HashOfKey(std::string_view key) {
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a, and a last round that stirs the high bits.
  for (const unsigned char byte : key) hash = (hash ^ byte) * 0x100000001b3;
  return ((hash ^ hash >> 32) * 0x9e3779b97f4a7c15) >> 32;
}

}  // namespace tpuinput::histories
