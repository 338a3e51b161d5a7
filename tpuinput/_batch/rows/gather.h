// Copies picked rows of many parts into one batch, a column at a time.

#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace tpuinput::rows {

// A pick is a part's number times 2^32, plus a row of that part.
inline int64_t PartOf(int64_t pick) { return pick >> 32; }
inline int64_t RowOf(int64_t pick) { return pick & 0xffffffff; }

// The rows of one part that the picks lie among.
struct RowRange {
  int64_t start, stop;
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

inline void CopyRow(const char* from, int64_t from_size, int64_t count, int64_t to_size, char* to) {
  if (from_size == to_size) {
    std::memcpy(to, from, count * to_size);
  } else {
    std::copy_n(reinterpret_cast<const int32_t*>(from), count, reinterpret_cast<int64_t*>(to));
  }
}

// Writes the offsets of the picked rows, and where each starts in its part.
void Measure(const std::vector<Part>& parts, Picks picks, int64_t* offsets, int64_t* starts);

// For parts that all have one width. `item_size` is the output's, and no less than any part's.
void CopyUniform(const std::vector<Part>& parts, Picks picks, int64_t item_size, char* out);

// For any parts, with what `Measure` wrote. `out` has room for one item more than the rows hold.
void CopyRagged(const std::vector<Part>& parts, Picks picks, const int64_t* offsets,
                const int64_t* starts, int64_t item_size, char* out);

}  // namespace tpuinput::rows
