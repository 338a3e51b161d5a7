// Copies picked rows of many parts into one batch, a column at a time.

#pragma once

#include <cstdint>
#include <vector>

namespace tpuinput::rows {

// A pick is a part's number times 2^32, plus a row of that part.
inline int64_t PartOf(int64_t pick) { return pick >> 32; }
inline int64_t RowOf(int64_t pick) { return pick & 0xffffffff; }

// The rows of one part that the picks lie among.
struct RowRange {
  int64_t start = INT64_MAX, stop = 0;
};

struct Picks {
  const int64_t* data;
  int64_t size;
  const RowRange* ranges;  // By part.
};

// One column of one part.
struct Part {
  const char* values;
  int64_t item_size;       // 4 or 8. Only signed integers may be widened.
  const int64_t* offsets;  // Null if all rows have `width`.
  int64_t width;
};

// Writes the offsets of the picked rows, and where each starts in its part.
void Measure(const std::vector<Part>& parts, Picks picks, int64_t* offsets, int64_t* starts);

// For parts that all have one width. `item_size` is the output's, and no less than any part's.
void CopyUniform(const std::vector<Part>& parts, Picks picks, int64_t item_size, char* out);

// For any parts, with what `Measure` wrote. `out` has room for one item more than the rows hold.
void CopyRagged(const std::vector<Part>& parts, Picks picks, const int64_t* offsets,
                const int64_t* starts, int64_t item_size, char* out);

}  // namespace tpuinput::rows
