// Columns of numbers or text, or of lists of either, in Arrow's layout. The decoders make these.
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
struct DecodedField {
  std::string name, format;
  std::string list_format;  // Empty, "+L", or that of lists of one length.

  bool is_text() const { return format == "U" || format == "Z"; }
  // Of a number of whole bytes, or of a text's offset. It is 0 for any other format.
  size_t item_size() const {
    size_t size = 1;
    for (const std::string_view letters : {"cC", "sS", "iIf", "lLgUZ"}) {
      if (format.size() == 1 && letters.find(format) != letters.npos) return size;
      size *= 2;
    }
    return 0;
  }
};

using DecodedFields = std::shared_ptr<const std::vector<DecodedField>>;

struct DecodedColumn {
  Allocation values, offsets, validity;
  Allocation text;    // The values are then its offsets, and one more than `size`.
  int64_t size = 0;   // Of the values.
  int64_t nulls = 0;  // Among the rows. With none there is no `validity`.
};

struct DecodedBatch {
  DecodedFields fields;
  std::vector<DecodedColumn> columns;
  int64_t rows;
};

// What Python holds.
struct SharedBatch {
  std::shared_ptr<const DecodedBatch> batch;
};

// Fills both structs, which then keep the batch alive.
void Export(const SharedBatch& shared, ArrowSchema& schema, ArrowArray& array);

}  // namespace tpuinput::rows
