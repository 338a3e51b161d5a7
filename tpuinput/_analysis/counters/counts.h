// What a window has found so far.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tpuinput {

// Counts from 1 to 32 have a bin each. Above, there are 16 bins a doubling.
uint32_t BinOf(uint64_t count);
uint64_t LargestIn(uint32_t bin);

// A branch that is hardly ever taken costs less than a maximum.
inline void Raise(uint32_t& most, uint32_t value) {
  if (__builtin_expect(value > most, 0)) most = value;
}

struct WindowCounts {
  explicit WindowCounts(uint32_t num_owners)
      : num_owners(num_owners), histogram(num_owners + 1), unique_sums(num_owners) {}

  // Counts a row's entries in all, and takes away those of the row that it pushes out.
  void AddRow(uint32_t gained, uint32_t lost) {
    Raise(most_entries, entries += gained - lost);
    if (gained > longest_row) NoteLongestRow(gained);
    ++histogram[line_starts[gained] + num_owners];
  }
  void NoteLongestRow(uint32_t length);

  const uint32_t num_owners;
  uint32_t entries = 0;  // In the window now: its ids, less those that were merged.
  // The most that any window has had: in one partition, and in all together.
  uint32_t most_ids = 0, most_unique_ids = 0, most_entries = 0;
  uint32_t most_in_a_row = 0, longest_row = 0;  // The most entries of one row, in the same two.
  // [1 + bin, owner]: the rows that gave the owner so many entries. One more owner stands for all.
  // The first line takes counts of 0, and means nothing.
  std::vector<int64_t> histogram;
  std::vector<size_t> line_starts = {0};  // In `histogram`, by entries up to `longest_row`.
  // [owner]: its unique ids, summed over each window's worth of rows in turn.
  std::vector<int64_t> unique_sums;
};

}  // namespace tpuinput
