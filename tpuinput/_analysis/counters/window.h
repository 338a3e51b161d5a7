// Slides a window of one SparseCore's rows over a stack's ids, and counts what each owner is asked.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "block.h"
#include "counts.h"
#include "id_ring.h"
#include "key_cache.h"
#include "row_ring.h"

namespace tpuinput {

// Repeats are found through a cache. One that it has lost counts as new, so no figure is too low.
class Window {
 public:
  Window(uint32_t num_owners, uint32_t rows)  // The owners are a power of two.
      : counts(num_owners), rows_(rows) {}

  // Whether `Add` may be given these. Each call must have the same features.
  bool Takes(const std::vector<Column>& columns) const;
  void Add(const std::vector<Column>& columns, int64_t start, int64_t stop);

  WindowCounts counts;

 private:
  Block NextBlock(const std::vector<Column>& columns, int64_t start, int64_t stop);

  const uint32_t rows_;
  uint32_t next_row_ = 0;  // In a ring of `rows_`.
  KeyCache cache_;
  // The first rows choose one of these, by which is faster. Both give the same counts.
  std::optional<IdRing> id_ring_;
  std::optional<RowRing> row_ring_;
};

}  // namespace tpuinput
