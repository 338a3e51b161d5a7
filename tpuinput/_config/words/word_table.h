// Numbers distinct words in the order that they first come.

#pragma once

#include "column.h"

namespace tpuinput::cells {

// Any number of threads may call Find at once, but none while another calls Add.
class WordTable {
 public:
  // Writes each word's number, which is a new one if the table lacks it. Throws past 2^31 words.
  void Add(const Column& words, int32_t* numbers);
  // Writes each word's number, or -1.
  void Find(const Column& words, int32_t* numbers) const;

  int64_t size() const { return static_cast<int64_t>(offsets.size()) - 1; }

  // The words, as a Column holds them.
  std::vector<char> data;
  std::vector<int64_t> offsets{0};

 private:
  // A word of up to 11 bytes is its own key, so finding it touches one cache line.
  struct Slot {
    uint64_t key;   // Its first 8 bytes, or a longer word's hash.
    uint32_t rest;  // Its next 3 and, in the top byte, its size; for a longer word, all ones.
    int32_t number = -1;
  };

  template <typename Visit>
  void ForEachPlace(const Column& words, int64_t first, int64_t count, Visit visit) const;
  size_t Start(const Slot& slot) const;
  void MakeRoom(int64_t more);

  std::vector<Slot> slots_ = std::vector<Slot>(512);
  int shift_ = 64 - 9;
};

}  // namespace tpuinput::cells
