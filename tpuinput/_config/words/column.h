#pragma once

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

  std::string_view at(int64_t i) const {
    return {data.data() + offsets[i], static_cast<size_t>(offsets[i + 1] - offsets[i])};
  }
};

}  // namespace tpuinput::cells
