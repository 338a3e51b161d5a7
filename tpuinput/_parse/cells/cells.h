// Parses a column of text cells into ids, numbers or words.

#ifndef TPUINPUT_PARSE_CELLS_CELLS_H_
#define TPUINPUT_PARSE_CELLS_CELLS_H_

#include "column.h"

namespace tpuinput::cells {

template <typename T>
struct Parsed {
  std::vector<T> values;
  std::vector<int64_t> offsets;  // Cell i gave values[offsets[i], offsets[i + 1]).
  // Items that cannot be parsed give no value. They are counted, and the first is kept.
  int64_t num_bad = 0;
  int64_t bad_cell = -1;
  std::string bad_item;

  void Refuse(std::string_view item) {
    if (num_bad++ == 0) bad_item = item;
  }
};

// In each function, `separator` stands between the items of a cell, or is empty for one item a
// cell. Between numbers it is no digit. Empty items are skipped. A cell may also be a list; see
// lists.h.

// Ids are from -2^63 to 2^64 - 1. Negative ones wrap, and `negatives` gets their positions.
// A decimal id may end in ".0". A hex id has no sign, and may start with "0x".
Parsed<uint64_t> ParseIds(const Column& column, std::string_view separator, bool hex,
                          std::vector<int64_t>& negatives);

// "true" and "false" are 1 and 0. `decimal` is the decimal mark.
Parsed<double> ParseNumbers(const Column& column, std::string_view separator, char decimal);

// The values are where each word ends in `words`, which gets their bytes. Words keep their
// spaces, but in a list. Without `lists`, brackets are text like any other.
Parsed<int64_t> SplitWords(const Column& column, std::string_view separator, bool lists,
                           std::vector<char>& words);

// Whether SplitWords, with no separator, would give each cell that is not empty as it stands.
bool ArePlainWords(const Column& column, bool lists);

// Returns offsets that cut the data into the cells that are not empty. `by_cell` gets those of
// Parsed.
std::vector<int64_t> FilledCells(const Column& column, std::vector<int64_t>& by_cell);

}  // namespace tpuinput::cells

#endif  // TPUINPUT_PARSE_CELLS_CELLS_H_
