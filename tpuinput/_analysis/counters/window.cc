#include "window.h"

#include <algorithm>
#include <new>

namespace tpuinput {
namespace {

constexpr uint64_t kBlockIds = 1024;  // A block's arrays stay in the nearest cache.
constexpr uint64_t kMostEntries = 1 << 28;
constexpr uint64_t kMostOwnersPerId = 6;  // Of a mean row, for a RowRing to be the faster.

}  // namespace

bool Window::Takes(const std::vector<Column>& columns) const {
  return !row_ring_ || row_ring_->Takes(columns);
}

void Window::Add(const std::vector<Column>& columns, int64_t start, int64_t stop) {
  if (start < stop && !id_ring_ && !row_ring_) {
    const uint64_t ids = IdsIn(columns, start, stop), rows = stop - start;
    const bool are_long = ids > rows && ids * kMostOwnersPerId / counts.num_owners >= rows;
    if (are_long && RowRing::CanHold(columns, counts.num_owners, rows_)) {
      row_ring_.emplace(columns.size(), counts.num_owners, rows_);
    } else {
      id_ring_.emplace(counts.num_owners, rows_);
    }
  }
  while (start < stop) {
    const Block block = NextBlock(columns, start, stop);
    row_ring_ ? row_ring_->Add(block, cache_, counts) : id_ring_->Add(block, cache_, counts);
    start = block.stop;
    if ((next_row_ += block.rows()) < rows_) continue;
    next_row_ = 0;
    for (uint32_t owner = 0; owner < counts.num_owners; ++owner)
      counts.unique_sums[owner] += row_ring_ ? row_ring_->Unique(owner) : id_ring_->Unique(owner);
  }
}

// Takes at least one row. Only a block's first row can outgrow the cache, so the figures do not
// depend on where blocks begin.
Block Window::NextBlock(const std::vector<Column>& columns, int64_t start, int64_t stop) {
  const uint64_t needed = counts.entries + IdsIn(columns, start, start + 1);
  if (needed > kMostEntries) throw std::bad_alloc();
  if (needed >= cache_.capacity()) cache_.Grow(needed);
  const uint64_t room = std::min(cache_.capacity() - counts.entries - 1, kBlockIds);
  stop = std::min(stop, start + (rows_ - next_row_));
  if (row_ring_) stop = std::min(stop, start + RowRing::kBlockRows);
  int64_t end = start + 1;
  while (end < stop) {
    const int64_t middle = stop - (stop - end) / 2;
    if (IdsIn(columns, start, middle) <= room) {
      end = middle;
    } else {
      stop = middle - 1;
    }
  }
  return {columns, start, end, static_cast<uint32_t>(IdsIn(columns, start, end)), next_row_};
}

}  // namespace tpuinput
