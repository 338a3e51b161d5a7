// All the columns of some rows as one object, so that Python's work does not grow with their
// number.
#pragma once

#include <cstdint>
#include <vector>

#include "memory.h"

namespace tpuinput::rows {

enum class Item { kInt32, kInt64, kUint64, kFloat32 };

inline int64_t SizeOf(Item item) { return item == Item::kInt32 || item == Item::kFloat32 ? 4 : 8; }

// As `IdBatch` holds it. Its offsets are known to be sound.
struct TableColumn {
  Item item = Item::kInt32;
  const char* values = nullptr;
  const float* weights = nullptr;    // Optional.
  const int64_t* offsets = nullptr;  // Null if all rows have `width`, which is -1 otherwise.
  int64_t width = -1;
  int64_t size = 0;  // Of the values, and of the weights.
  bool is_writable = false;
  Owner values_owner, weights_owner, offsets_owner;

  int64_t Start(int64_t row) const { return offsets ? offsets[row] : row * width; }

  TableColumn View(int64_t start, int64_t stop) const {
    TableColumn view = *this;
    if (offsets) {
      view.offsets += start;
    } else {
      view.values += start * width * SizeOf(item);
      if (weights) view.weights += start * width;
      view.size = (stop - start) * width;
    }
    return view;
  }
};

// An owner may be a Python object, so the last copy of a table must end with the GIL held.
struct Table {
  std::vector<TableColumn> columns;
  int64_t rows = 0;
};

}  // namespace tpuinput::rows
