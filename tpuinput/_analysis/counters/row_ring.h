// Holds a window's rows as a count for each row and owner. With few owners and long rows, that
// leaves little to do for each id.
//
// An entry adds 1 to its owner's unique ids from the row where its key's last id leaves the window,
// or from its own row if that is later, until it leaves too. It is then said to take over.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "block.h"
#include "counts.h"
#include "key_cache.h"

namespace tpuinput {

class RowRing {
 public:
  static constexpr uint32_t kBlockRows = 128;  // At most.

  static bool CanHold(const std::vector<Column>& columns, uint32_t num_owners, uint32_t rows);
  RowRing(size_t num_columns, uint32_t num_owners, uint32_t rows);

  bool Takes(const std::vector<Column>& columns) const;
  void Add(const Block& block, KeyCache& cache, WindowCounts& counts);
  uint32_t Unique(uint32_t owner) const { return unique_[owner]; }

 private:
  void StampIds(const Block& block);
  void FindCells(const Block& block);
  void CountIds(size_t size);
  void CountRows(const Block& block, WindowCounts& counts);
  uint32_t Slide(const Block& block, WindowCounts& counts);
  void AddToHistogram(uint32_t rows, uint32_t most_in_a_row, WindowCounts& counts) const;
  void KeepBlock(const Block& block);

  const uint32_t rows_, width_;  // The width is the owners, and at least a vector.
  uint32_t column_bits_ = 0;     // An id's stamp is its row's number, then its column in these.
  uint32_t next_stamp_ = 0;

  // [row, owner], for a ring of the window's rows and then the block's: the row's entries, and
  // the entries that take over when it leaves.
  std::vector<uint32_t> entries_, takeovers_;
  std::vector<uint32_t> totals_;        // Each row's entries, in the same ring.
  std::vector<uint32_t> ids_, unique_;  // By owner, in the window.

  // By id of the block, with room for a vector past the last.
  std::vector<uint32_t> keys_, owners_, stamps_, ages_, entry_cells_, takeover_cells_;
};

}  // namespace tpuinput
