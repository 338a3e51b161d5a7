// Parses a column of text cells into ids, numbers, times or words. Each rule looks at one cell.

#pragma once

#include "word_table.h"

namespace tpuinput::cells {

// A cell is a list (see lists.h) or one item. `separator` parts each item further.
struct Rules {
  std::string_view separator;        // It may be empty. Between numbers it is no digit.
  std::vector<std::string> missing;  // Such a cell is never parted.
  char decimal;
  std::string_view lists;    // Not 0 where a cell may be a list: one byte a cell, or one for all.
  bool parts_quoted = true;  // Whether the separator parts a list's quoted items too.
};

template <typename T>
struct Parsed {
  std::vector<T> values;
  std::vector<int64_t> offsets;  // Cell i gave values[offsets[i], offsets[i + 1]).
  // Positions of values that only keep a place: for a missing id, and for a null in a list.
  std::vector<int64_t> missing, nulls;
  // Items that cannot be parsed give no value. They are counted, and the first is kept.
  int64_t num_bad = 0;
  std::vector<int64_t> bad_cells;  // The cell of each.
  std::string bad_item;

  void Refuse(std::string_view item) {
    if (num_bad++ == 0) bad_item = item;
  }
  void KeepPlace(std::vector<int64_t>& positions) {
    positions.push_back(static_cast<int64_t>(values.size()));
    values.emplace_back();
  }
};

// Ids are from -2^63 to 2^64 - 1. Negative ones wrap, and `negatives` gets their positions. A
// decimal id may end in ".0". A hex id has no sign, and may start with "0x". In both and in
// numbers, "true" and "false" are 1 and 0, NaN is missing, and empty items are skipped.
Parsed<uint64_t> ParseIds(const Column& column, const Rules& rules, bool hex,
                          std::vector<int64_t>& negatives);

// A missing number is NaN.
Parsed<float> ParseNumbers(const Column& column, const Rules& rules);

// Gives the times of times.h. A cell is parted as one of words is. NaN and NaT are missing. With
// `per_second` 0, a number is refused.
Parsed<int64_t> ParseTimes(const Column& column, const Rules& rules, int64_t per_second,
                           bool in_nanoseconds);

// Gives a number for each cell, if each is empty or spells one as a stored integer is spelled, in
// up to 18 digits. An empty cell gives INT64_MIN. Otherwise it returns false.
bool ParsePlainIntegers(const Column& column, std::vector<int64_t>& numbers);

enum class Spaces { kKeep, kStripCells, kStripWords };

// The values are the words' numbers in `distinct`.
Parsed<int32_t> SplitWords(const Column& column, const Rules& rules, Spaces spaces, bool keep_empty,
                           WordTable& distinct);

// Returns the words that spelling.py must look at: all those that it may change or refuse, and
// those among `marked`.
std::vector<int64_t> OddWords(const Column& words, const std::vector<std::string>& marked);

}  // namespace tpuinput::cells
