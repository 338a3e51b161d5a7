#ifndef TPUINPUT_CONFIG_WORDS_COLUMN_H_
#define TPUINPUT_CONFIG_WORDS_COLUMN_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tpuinput::cells {

// A column as Arrow holds it: cell i is data[offsets[i], offsets[i + 1]).
struct Column {
  std::string_view data;
  const int64_t* offsets;  // Never falling, and within `data`.
  int64_t num_cells;
};

}  // namespace tpuinput::cells

#endif  // TPUINPUT_CONFIG_WORDS_COLUMN_H_
