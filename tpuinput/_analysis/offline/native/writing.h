// Turns columns into a TFRecord file of tf.train.Example, one a row.

#pragma once

#include "examples.h"

namespace tpuinput::cells {

struct ListColumn {
  std::string name;
  ListKind kind;
  const int64_t* offsets;  // Row i has the values from offsets[i] to offsets[i + 1].
  std::string_view data;   // The values: int64s, floats, or the bytes that `cuts` cut.
  const int64_t* cuts;
};

std::vector<char> WriteRecords(const std::vector<ListColumn>& columns, int64_t num_rows);

}  // namespace tpuinput::cells
