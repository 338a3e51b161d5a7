// Columns of numbers, or of lists of them, in Arrow's layout. The decoders make these.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "arrow_abi.h"
#include "memory.h"

namespace tpuinput::rows {

// The formats are those of Arrow's C data interface.
struct NumberField {
  std::string name, format;
  std::string list_format;  // Empty, "+L", or that of lists of one length.

  // It is 0 for a format that is no number of whole bytes.
  size_t item_size() const {
    size_t size = 1;
    for (const std::string_view letters : {"cC", "sS", "iIf", "lLg"}) {
      if (format.size() == 1 && letters.find(format) != letters.npos) return size;
      size *= 2;
    }
    return 0;
  }
};

using NumberFields = std::shared_ptr<const std::vector<NumberField>>;

struct NumberColumn {
  Allocation values, offsets, validity;
  int64_t size = 0;   // Of the values.
  int64_t nulls = 0;  // Among the rows. With none there is no `validity`.
};

struct NumberBatch {
  NumberFields fields;
  std::vector<NumberColumn> columns;
  int64_t rows;
};

// What Python holds.
struct SharedBatch {
  std::shared_ptr<const NumberBatch> batch;
};

// Fills both structs, which then keep the batch alive.
void Export(const SharedBatch& shared, ArrowSchema& schema, ArrowArray& array);

}  // namespace tpuinput::rows
