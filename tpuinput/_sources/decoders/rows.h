// Finds the rows of delimited text and tidies them into the one form that Arrow splits.
//
// Arrow cannot count or skip rows without splitting them, fill a short line, take a delimiter of
// several characters, or say which line a row came from. This pass does those.

#ifndef TPUINPUT_SOURCES_DECODERS_ROWS_H_
#define TPUINPUT_SOURCES_DECODERS_ROWS_H_

#include <cstdint>
#include <string_view>
#include <vector>

namespace tpuinput::cells {

struct Dialect {
  std::string_view delimiter;  // Not empty. A single space stands for any run of spaces.
  char tidy_delimiter;         // What the tidy text has in its place.
  int64_t num_cells;
  bool quoting;
  bool strip_spaces;
  bool pad_short_lines;
  bool skip_blank_lines;  // Lines of nothing but spaces.
  bool skip_empty_lines;  // Lines whose cells are all empty.
  size_t max_row_bytes = SIZE_MAX;
  bool escapes = false;  // A backslash takes the meaning from a quote, a delimiter or a line end.
};

enum class RowFault { kNone, kCellCount, kOpenQuote, kTooLong };

struct Rows {
  std::vector<char> tidy;       // Each row has `num_cells` cells and ends in "\n".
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

}  // namespace tpuinput::cells

#endif  // TPUINPUT_SOURCES_DECODERS_ROWS_H_
