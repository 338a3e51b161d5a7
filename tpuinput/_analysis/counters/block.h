// A few rows of a stack's ids, which a window takes together so that its loops vectorize.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tpuinput {

// One feature's clean ids. Row i is ids[Start(i), Start(i + 1)).
struct Column {
  const int32_t* ids;
  const int64_t* offsets;  // Null if every row has `width` ids.
  int64_t width;
  uint32_t rotation;
  uint32_t first_row;  // Of its table, among the stack's.
  bool sequence;       // Equal ids of one row are merged unless this is set.

  int64_t Start(int64_t row) const { return offsets ? offsets[row] : row * width; }
};

inline uint64_t IdsIn(const std::vector<Column>& columns, int64_t start, int64_t stop) {
  uint64_t count = 0;
  for (const Column& column : columns) count += column.Start(stop) - column.Start(start);
  return count;
}

struct Block {
  const std::vector<Column>& columns;
  int64_t start, stop;  // Its rows.
  uint32_t size;        // Its ids.
  uint32_t place;       // Of its first row, in a ring of the window's rows. It does not wrap.

  uint32_t rows() const { return stop - start; }

  // Gives each id's row in the stack and its owner, row by row.
  void ReadKeys(uint32_t num_owners, uint32_t* keys, uint32_t* owners) const {
    const int64_t step = columns.size() == 1 ? stop - start : 1;
    for (int64_t row = start; row < stop; row += step) {
      for (const Column& column : columns) {
        const uint32_t first_row = column.first_row, rotation = column.rotation;
        const int32_t* const ids = column.ids + column.Start(row);
        const size_t count = column.Start(row + step) - column.Start(row);
        for (size_t i = 0; i < count; ++i) {
          const uint32_t id = ids[i];
          keys[i] = id + first_row, owners[i] = (id + rotation) & (num_owners - 1);
        }
        keys += count, owners += count;
      }
    }
  }
};

}  // namespace tpuinput
