// Slides a window of one SparseCore's rows over a stack's ids, and counts what each owner is asked.
#pragma once

#include <cstdint>
#include <vector>

namespace tpuinput {

// One feature's clean ids. Row i is ids[offsets[i], offsets[i + 1]).
struct Column {
  const int32_t* ids;
  const int64_t* offsets;
  uint32_t rotation;
  uint32_t first_row;  // Of its table, among the stack's.
  bool sequence;       // Equal ids of one row are merged unless this is set.
};

// Counts from 1 to 32 have a bin each. Above, there are 16 bins a doubling.
uint32_t BinOf(uint64_t count);
uint64_t LargestIn(uint32_t bin);

// Repeats are found through a cache. One that it has lost counts as new, so no figure is too low.
class Window {
 public:
  Window(uint32_t num_owners, uint32_t rows);  // The owners are a power of two.

  void Add(const std::vector<Column>& columns, int64_t start, int64_t stop);

  const uint32_t num_owners, rows;
  // The most that any `rows` rows in a run have had: in one partition, and in all together.
  uint64_t most_ids = 0, most_unique_ids = 0, most_entries = 0;
  uint64_t most_in_a_row = 0, longest_row = 0;  // Likewise, for one row.
  // [bin, owner]: the rows that gave the owner so many entries. One more owner stands for all.
  std::vector<int64_t> histogram;
  // [owner]: its unique ids, summed over each `rows` rows in turn.
  std::vector<int64_t> unique_sums;

 private:
  struct Slot {
    uint32_t key, entry;  // The last entry with its hash.
  };
  struct Owner {
    uint32_t ids = 0, unique = 0, in_row = 0;
  };

  void AddRow(const std::vector<Column>& columns, int64_t row, int64_t stop_row);
  void Reserve(uint64_t more);
  int64_t* Bin(uint64_t entries);
  static uint32_t Hash(uint32_t key, uint32_t shift) { return key * 0x9E3779B1u >> shift; }

  // A ring of entries, which are numbered modulo 2^32. Each is twice its owner, plus 1 while no
  // later entry is known to have its key. One more word takes writes that must do nothing.
  std::vector<uint32_t> entries_;
  uint32_t capacity_ = 0, begin_ = 0, end_ = 0;
  std::vector<uint32_t> row_ends_;  // A ring of `rows`.
  uint32_t next_row_ = 0;
  std::vector<Slot> slots_;
  uint32_t shift_ = 32;
  std::vector<Owner> owners_;
  std::vector<uint32_t> touched_;
};

}  // namespace tpuinput
