// Parses a record batch of stored numbers, all its columns in one call.
//
// It is a short cut: where the parser in Python would have anything to decide or to report, it
// gives up and leaves the batch to that.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "arrow_abi.h"
#include "table.h"

namespace tpuinput::plain {

struct IdRule {
  size_t column;
  uint64_t limit;  // Ids must be under it, or be `padding`. With 0, any will do.
  std::optional<int64_t> padding;
  int64_t max_length;
};

struct NumberRule {
  size_t column;
  int64_t width;
  bool is_required;  // Otherwise one that is missing is 0.
  float least, most;
};

struct Rules {
  std::vector<IdRule> ids;
  std::vector<NumberRule> numbers;
};

// Returns a column for each of the ids' rules, and one with all the numbers. `places` has the
// batch's column for each of the rules'. Ids that need no change stay in `owner`'s memory.
std::optional<rows::Table> Parse(const Rules& rules, const rows::ArrowSchema& schema,
                                 const rows::ArrowArray& batch, const std::vector<size_t>& places,
                                 const rows::Owner& owner);

}  // namespace tpuinput::plain
