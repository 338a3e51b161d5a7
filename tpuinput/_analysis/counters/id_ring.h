// Holds a window's rows id by id. Its cost does not grow with the owners.
#pragma once

#include <cstdint>
#include <vector>

#include "block.h"
#include "counts.h"
#include "key_cache.h"

namespace tpuinput {

class IdRing {
 public:
  IdRing(uint32_t num_owners, uint32_t rows)
      : lengths_(rows), loads_(num_owners), row_loads_(num_owners) {}

  void Add(const Block& block, KeyCache& cache, WindowCounts& counts);
  uint32_t Unique(uint32_t owner) const { return loads_[owner] >> 32; }

 private:
  void MakeRoom(const Block& block);
  void ReadRows(const Block& block);
  void ReadSingleIds(uint32_t size);
  void FlagIds(uint32_t size, KeyCache& cache);
  void CountRows(const Block& block, WindowCounts& counts);
  void CountSingleIds(uint32_t size, WindowCounts& counts);

  // The window's ids lie from `begin_` to `end_` in these two, and the block's follow.
  std::vector<uint32_t> owners_;
  std::vector<uint8_t> flags_;  // As it leaves: kUnique unless a later id is known to have its key.
  uint32_t begin_ = 0, end_ = 0;
  uint32_t position_ = 0;          // The ids so far, modulo 2^32.
  std::vector<uint32_t> lengths_;  // Of the window's rows, in a ring.
  uint64_t single_rows_ = 0;       // The latest rows that are known to have one id each.

  // By owner, for the window and for the row that is entering. Entries are in the low half of a
  // word and unique ids in the high, so one addition counts both.
  std::vector<uint64_t> loads_, row_loads_;

  // The rest describe the block. Those by id have room for a vector past the last.
  std::vector<uint32_t> block_lengths_, keys_, ages_;
  // Of the ids just before this one, how many are in its window, and how many it may merge with.
  std::vector<uint32_t> in_window_, mergeable_;
  std::vector<uint32_t> replaced_;       // The place of the id whose key this one takes over.
  std::vector<uint8_t> entering_flags_;  // With kUnique if its key is new to the window.
};

}  // namespace tpuinput
