#include "row_ring.h"

#include <algorithm>
#include <utility>

#include "widest.h"

namespace tpuinput {
namespace {

constexpr uint32_t kLanes = 8;
using Lanes = int32_t __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

constexpr uint64_t kMostCells = 1 << 22, kMostColumns = 256;  // So stamps and cells fit 31 bits.
constexpr uint32_t kMostCompared = 10;  // Entries of a row and owner. Past it, a scalar loop wins.

Lanes& LanesAt(uint32_t* at) { return *reinterpret_cast<Lanes*>(at); }
const Lanes& LanesAt(const uint32_t* at) { return *reinterpret_cast<const Lanes*>(at); }

void RaiseToLargest(uint32_t& most, const Lanes& lanes) {
  for (uint32_t lane = 0; lane < kLanes; ++lane) Raise(most, lanes[lane]);
}

bool AllMerge(const std::vector<Column>& columns) {
  return std::none_of(columns.begin(), columns.end(), [](auto& one) { return one.sequence; });
}

}  // namespace

bool RowRing::CanHold(const std::vector<Column>& columns, uint32_t num_owners, uint32_t rows) {
  const uint64_t cells = (uint64_t{rows} + kBlockRows) * std::max(num_owners, kLanes);
  return AllMerge(columns) && columns.size() <= kMostColumns && cells <= kMostCells;
}

RowRing::RowRing(size_t num_columns, uint32_t num_owners, uint32_t rows)
    : rows_(rows),
      width_(std::max(num_owners, kLanes)),
      entries_((rows + std::min(rows, kBlockRows)) * width_),
      takeovers_(entries_.size()),
      totals_(rows),
      ids_(width_),
      unique_(width_) {
  while (num_columns > size_t{1} << column_bits_) ++column_bits_;
}

bool RowRing::Takes(const std::vector<Column>& columns) const {
  return AllMerge(columns) && columns.size() <= size_t{1} << column_bits_;
}

void RowRing::Add(const Block& block, KeyCache& cache, WindowCounts& counts) {
  if (const size_t size = block.size + kLanes; size > keys_.size()) {
    for (auto* one : {&keys_, &owners_, &stamps_, &ages_, &entry_cells_, &takeover_cells_})
      one->resize(size);
  }
  WithWidestVectors([&] {
    block.ReadKeys(counts.num_owners, keys_.data(), owners_.data());
    StampIds(block);
    const auto stamp_of = [stamps = stamps_.data()](size_t i) { return stamps[i]; };
    cache.FindAges(keys_.data(), block.size, stamp_of, ages_.data());
    FindCells(block);
    CountIds(block.size);
    CountRows(block, counts);
    AddToHistogram(block.rows(), Slide(block, counts), counts);
  });
  KeepBlock(block);
}

void RowRing::StampIds(const Block& block) {
  uint32_t *const stamps = stamps_.data(), stamp = next_stamp_;
  const uint32_t step = 1 << column_bits_;
  const Column *const first = block.columns.data(), *const last = first + block.columns.size();
  size_t at = 0;
  for (int64_t row = block.start, stop = block.stop; row < stop; ++row, stamp += step) {
    uint32_t sample = stamp;
    for (const Column* column = first; column != last; ++column, ++sample) {
      const size_t end = at + (column->Start(row + 1) - column->Start(row));
      do {
        LanesAt(stamps + at) = Lanes{} + static_cast<int32_t>(sample);
      } while ((at += kLanes) < end);
      at = end;
    }
  }
}

void RowRing::FindCells(const Block& block) {
  const uint32_t *ages = ages_.data(), *stamps = stamps_.data(), *owners = owners_.data();
  uint32_t *const entry_cells = entry_cells_.data(), *const takeovers = takeover_cells_.data();
  const uint32_t bits = column_bits_, first = next_stamp_, shift = __builtin_ctz(width_);
  const int32_t rows = rows_, place = block.place;
  const size_t size = block.size;
  for (size_t i = 0; i < size; ++i)
    entry_cells[i] = ((rows + ((stamps[i] - first) >> bits)) << shift) + owners[i];
  // A key that is older than the window counts as if it were in the row that is leaving.
  const uint32_t oldest = rows << bits;
  for (size_t i = 0; i < size; ++i) {
    const int32_t earlier = static_cast<int32_t>(stamps[i] - first - std::min(ages[i], oldest));
    const int32_t in_block = earlier >> bits, in_ring = in_block + place;
    const int32_t row = in_block >= 0 ? rows + in_block : in_ring + (in_ring < 0 ? rows : 0);
    takeovers[i] = (row << shift) + owners[i];
  }
}

void RowRing::CountIds(size_t size) {
  uint32_t* const is_entry = ages_.data();
  for (size_t i = 0; i < size; ++i) is_entry[i] = is_entry[i] != 0;  // Else its sample has its key.
  const auto count = [&](uint32_t* counts, const uint32_t* cells) {
#pragma GCC unroll 4
    for (size_t i = 0; i < size; ++i) counts[cells[i]] += is_entry[i];
  };
  count(entries_.data(), entry_cells_.data());
  count(takeovers_.data(), takeover_cells_.data());
}

void RowRing::CountRows(const Block& block, WindowCounts& counts) {
  const size_t width = width_;
  const uint32_t* entering = &entries_[rows_ * width];
  uint32_t* const totals = &totals_[block.place];
  for (size_t row = 0, rows = block.rows(); row < rows; ++row, entering += width) {
    Lanes sums = LanesAt(entering);
    for (size_t owner = kLanes; owner < width; owner += kLanes) sums += LanesAt(entering + owner);
    uint32_t total = 0;
    for (uint32_t lane = 0; lane < kLanes; ++lane) total += sums[lane];
    counts.AddRow(total, std::exchange(totals[row], total));
  }
}

// Returns the most entries that a row of the block gives one owner.
uint32_t RowRing::Slide(const Block& block, WindowCounts& counts) {
  const size_t width = width_, cells = block.rows() * width;
  const uint32_t *entering = &entries_[rows_ * width], *leaving = &entries_[block.place * width];
  const uint32_t* const takeovers = &takeovers_[block.place * width];
  Lanes most_ids = {}, most_unique = {}, in_a_row = {};
  for (size_t owner = 0; owner < width; owner += kLanes) {
    Lanes ids = LanesAt(&ids_[owner]), unique = LanesAt(&unique_[owner]);
    for (size_t at = owner; at < cells; at += width) {
      const Lanes gained = LanesAt(entering + at), lost = LanesAt(leaving + at);
      ids += gained - lost;
      unique += LanesAt(takeovers + at) - lost;
      most_ids = ids > most_ids ? ids : most_ids;
      most_unique = unique > most_unique ? unique : most_unique;
      in_a_row = gained > in_a_row ? gained : in_a_row;
    }
    LanesAt(&ids_[owner]) = ids, LanesAt(&unique_[owner]) = unique;
  }
  RaiseToLargest(counts.most_ids, most_ids);
  RaiseToLargest(counts.most_unique_ids, most_unique);
  uint32_t most_in_a_row = 0;
  for (uint32_t lane = 0; lane < kLanes; ++lane)
    most_in_a_row = std::max<uint32_t>(most_in_a_row, in_a_row[lane]);
  Raise(counts.most_in_a_row, most_in_a_row);
  return most_in_a_row;
}

void RowRing::AddToHistogram(uint32_t rows, uint32_t most_in_a_row, WindowCounts& counts) const {
  const size_t width = width_, cells = rows * width, owners = counts.num_owners;
  const uint32_t* const entering = &entries_[rows_ * width];
  const size_t* const line_starts = counts.line_starts.data();
  int64_t* const histogram = counts.histogram.data();
  if (most_in_a_row > kMostCompared || owners < kLanes) {
    for (const uint32_t* row = entering; row != entering + cells; row += width) {
#pragma GCC unroll 8
      for (size_t owner = 0; owner < owners; ++owner) ++histogram[line_starts[row[owner]] + owner];
    }
    return;
  }
  for (int32_t count = 1; count <= static_cast<int32_t>(most_in_a_row); ++count) {
    for (size_t owner = 0; owner < width; owner += kLanes) {
      Lanes found = {};
#pragma GCC unroll 4
      for (size_t at = owner; at < cells; at += width) found -= LanesAt(entering + at) == count;
      int64_t* const line = histogram + line_starts[count] + owner;
      for (uint32_t lane = 0; lane < kLanes; ++lane) line[lane] += found[lane];
    }
  }
}

void RowRing::KeepBlock(const Block& block) {
  for (std::vector<uint32_t>* cells : {&entries_, &takeovers_}) {
    uint32_t* const entering = cells->data() + rows_ * width_;
    std::copy_n(entering, block.rows() * width_, cells->data() + block.place * width_);
    std::fill_n(entering, block.rows() * width_, 0);
  }
  next_stamp_ += block.rows() << column_bits_;
}

}  // namespace tpuinput
