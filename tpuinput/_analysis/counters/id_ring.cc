#include "id_ring.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <new>
#include <utility>

#include "widest.h"

namespace tpuinput {
namespace {

constexpr uint64_t kMostIds = 1 << 29;

constexpr uint8_t kEntry = 1, kUnique = 2;  // An id is an entry unless it is merged.
constexpr uint64_t kLoadOfFlags[] = {0, 1, uint64_t{1} << 32, 1 + (uint64_t{1} << 32)};

constexpr uint32_t kLanes = 4;
using Lanes = uint32_t __attribute__((vector_size(4 * kLanes)));

}  // namespace

void IdRing::Add(const Block& block, KeyCache& cache, WindowCounts& counts) {
  const std::vector<Column>& columns = block.columns;
  const bool single_ids = columns.size() == 1 && !columns[0].offsets && columns[0].width == 1;
  const bool all_single = single_ids && single_rows_ >= lengths_.size();
  single_rows_ = single_ids ? single_rows_ + block.rows() : 0;
  MakeRoom(block);
  WithWidestVectors([&] {
    block.ReadKeys(counts.num_owners, keys_.data(), owners_.data() + end_);
    all_single ? ReadSingleIds(block.size) : ReadRows(block);
    FlagIds(block.size, cache);
  });
  all_single ? CountSingleIds(block.size, counts) : CountRows(block, counts);
}

void IdRing::MakeRoom(const Block& block) {
  block_lengths_.resize(block.rows());
  if (const size_t size = block.size + kLanes; size > keys_.size()) {
    for (auto* one : {&keys_, &ages_, &in_window_, &mergeable_, &replaced_}) one->resize(size);
    entering_flags_.resize(size);
  }
  const size_t more = 2 * size_t{block.size};  // `FlagIds` writes past the block.
  if (end_ + more <= owners_.size()) return;
  if (end_ - begin_ + block.size > kMostIds) throw std::bad_alloc();
  if (begin_ > 0) {
    std::copy(owners_.begin() + begin_, owners_.begin() + end_, owners_.begin());
    std::copy(flags_.begin() + begin_, flags_.begin() + end_, flags_.begin());
  }
  end_ -= std::exchange(begin_, 0);
  const size_t size = std::max(owners_.size(), 2 * (end_ + more));
  flags_.resize(size);
  owners_.resize(size);
}

void IdRing::ReadRows(const Block& block) {
  uint32_t *const in_window = in_window_.data(), *const mergeable = mergeable_.data();
  uint32_t *entering = block_lengths_.data(), held = end_ - begin_;
  const uint32_t* leaving = &lengths_[block.place];
  size_t at = 0;
  for (int64_t row = block.start, stop = block.stop; row < stop; ++row) {
    const size_t row_begin = at;
    held -= *leaving++;
    for (const Column& column : block.columns) {
      const uint32_t length = column.Start(row + 1) - column.Start(row);
      const uint32_t merges = column.sequence ? 0 : UINT32_MAX;
      Lanes places = {0, 1, 2, 3};
      for (size_t i = at; i < at + length; i += kLanes, places += kLanes) {
        const Lanes before = places + held, in_sample = places & merges;
        std::memcpy(in_window + i, &before, sizeof(Lanes));
        std::memcpy(mergeable + i, &in_sample, sizeof(Lanes));
      }
      at += length, held += length;
    }
    *entering++ = at - row_begin;
  }
}

void IdRing::ReadSingleIds(uint32_t size) {
  std::fill_n(in_window_.data(), size, static_cast<uint32_t>(lengths_.size() - 1));
  std::fill_n(mergeable_.data(), size, 0);
}

void IdRing::FlagIds(uint32_t size, KeyCache& cache) {
  const uint32_t first = end_, position = std::exchange(position_, position_ + size);
  cache.FindAges(keys_.data(), size, [=](uint32_t i) { return position + i; }, ages_.data());
  const uint32_t *ages = ages_.data(), *in_window = in_window_.data();
  const uint32_t* const mergeable = mergeable_.data();
  uint32_t* const replaced = replaced_.data();
  uint8_t *const entering = entering_flags_.data(), *const flags = flags_.data();
  for (size_t i = 0; i < size; ++i)
    entering[i] = (ages[i] > mergeable[i] ? kEntry : 0) | (ages[i] > in_window[i] ? kUnique : 0);
  for (size_t i = 0; i < size; ++i) flags[first + i] = entering[i] | kUnique;
  // An id with a new key gets a place past the block, so that no branch depends on an id.
  for (uint32_t i = 0; i < size; ++i) {
    const uint32_t age = ages[i];
    replaced[i] = first + i + (age > in_window[i] ? size : -age);
  }
#pragma GCC unroll 4
  for (size_t i = 0; i < size; ++i) flags[replaced[i]] &= ~kUnique;
}

void IdRing::CountRows(const Block& block, WindowCounts& counts) {
  const uint32_t *leaving = owners_.data() + begin_, *entering = owners_.data() + end_;
  const uint8_t *leaving_flags = flags_.data() + begin_, *entering_flags = entering_flags_.data();
  uint64_t *const loads = loads_.data(), *const row_loads = row_loads_.data();
  uint32_t* kept_length = &lengths_[block.place];
  for (const size_t length : block_lengths_) {
    const size_t left = std::exchange(*kept_length++, length);
    uint64_t lost = 0, gained = 0;
    for (size_t i = 0; i < left; ++i) {
      const uint64_t load = kLoadOfFlags[leaving_flags[i]];
      loads[leaving[i]] -= load, lost += load;
    }
    for (size_t i = 0; i < length; ++i) {
      const uint64_t load = kLoadOfFlags[entering_flags[i]];
      row_loads[entering[i]] += load, gained += load;
    }
    counts.AddRow(gained, lost);

    int64_t* const histogram = counts.histogram.data();
    const size_t* const line_starts = counts.line_starts.data();
    const auto add_row_load = [&](size_t owner) {  // A second call for an owner adds nothing.
      const uint64_t row_load = std::exchange(row_loads[owner], 0), load = loads[owner] += row_load;
      Raise(counts.most_ids, load);
      Raise(counts.most_unique_ids, load >> 32);
      Raise(counts.most_in_a_row, row_load);
      ++histogram[line_starts[static_cast<uint32_t>(row_load)] + owner];
    };
    if (const size_t owners = counts.num_owners; length < owners) {
      for (size_t i = 0; i < length; ++i) add_row_load(entering[i]);
    } else {
      for (size_t owner = 0; owner < owners; ++owner) add_row_load(owner);
    }
    leaving += left, leaving_flags += left, entering += length, entering_flags += length;
  }
  begin_ = leaving - owners_.data(), end_ += block.size;
}

// One id leaves and one enters, so only the owners' loads can reach a new peak.
void IdRing::CountSingleIds(uint32_t size, WindowCounts& counts) {
  const uint32_t *const leaving = &owners_[begin_], *const entering = &owners_[end_];
  const uint8_t *leaving_flags = &flags_[begin_], *entering_flags = entering_flags_.data();
  uint64_t* const loads = loads_.data();
  int64_t* const line = &counts.histogram[counts.line_starts[1]];
#pragma GCC unroll 2
  for (size_t i = 0; i < size; ++i) {
    const size_t owner = entering[i];
    loads[leaving[i]] -= kLoadOfFlags[leaving_flags[i]];
    const uint64_t load = loads[owner] += kLoadOfFlags[entering_flags[i]];
    Raise(counts.most_ids, load);
    Raise(counts.most_unique_ids, load >> 32);
    ++line[owner];
  }
  line[counts.num_owners] += size;
  begin_ += size, end_ += size;
}

}  // namespace tpuinput
