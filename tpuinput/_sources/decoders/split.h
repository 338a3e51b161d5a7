// Splits the plainest delimited text into columns, in about a third of the time that Arrow takes.

#pragma once

#include "rows.h"

namespace tpuinput::cells {

constexpr size_t kSplitSlack = 80;  // Items that may be written past those that count.

struct SplitOutput {
  char* data;        // As long as the text, plus the slack. It gets the cells, column by column.
  int64_t* offsets;  // For each of `places`, one more than there are rows. They cut `data`.
  uint32_t* ends;    // Working memory: one for each cell, plus the slack.
};

// Gives the columns at `places`, which are distinct. Returns false unless `text` is `num_rows`
// lines of `num_cells` cells, and is either tidy or has "\n" for line ends and no quote.
bool SplitPlain(std::string_view text, char delimiter, int64_t num_rows, int64_t num_cells,
                const std::vector<int64_t>& places, const SplitOutput& out);

}  // namespace tpuinput::cells
