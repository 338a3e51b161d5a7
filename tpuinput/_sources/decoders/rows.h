// Finds the rows of delimited text, which is UTF-8, and tidies them into the form of split.h.

#pragma once

#include "column.h"

namespace tpuinput::cells {

constexpr char kTidyDelimiter = '\xff', kTidyLineEnd = '\xfe';  // UTF-8 has neither.

struct Dialect {
  std::string delimiter;  // Not empty. A single space stands for any run of spaces.
  int64_t num_cells;
  bool quoting;
  bool doubts_quotes;  // Whether to refuse a quoted cell that seems to take in further rows.
  bool pad_short_lines;
  bool skip_blank_lines;  // Lines of nothing but spaces.
  bool skip_empty_lines;  // Lines whose cells are all empty.
  size_t max_row_bytes = SIZE_MAX;
  bool escapes = false;  // A backslash takes the meaning from a quote, a delimiter or a line end.
};

enum class RowFault { kNone, kCellCount, kCutShort, kOpenQuote, kSwallowedRows, kTooLong };

struct Rows {
  std::vector<char> tidy;       // Each row has `num_cells` cells, with no quoting or escapes.
  std::vector<int64_t> lines;   // The line each row starts on, from 0.
  std::vector<int64_t> starts;  // And the byte.
  int64_t bytes_used = 0;       // Up to the first row that was not taken.
  int64_t lines_used = 0;
  RowFault fault = RowFault::kNone;  // It lies in the first row that was not taken.
  int64_t cells_found = 0;
};

// Takes up to `max_rows` whole rows from `text`. `at_end` says that no more text follows.
// Without `tidy` it only finds the same rows, and does not count their cells. With it, filling
// short lines can add `num_cells` bytes a row, so the caller keeps `max_rows` small.
Rows FindRows(std::string_view text, bool at_end, const Dialect& dialect, int64_t max_rows,
              bool tidy);

// Returns those of some whole rows that have too many cells, or too few.
std::vector<int64_t> MiscountedRows(const Column& rows, const Dialect& dialect);

// Returns each key in some JSON, once and as it is written.
std::vector<std::string> JsonKeys(std::string_view text);

}  // namespace tpuinput::cells
