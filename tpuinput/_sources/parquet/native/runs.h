// Parquet's hybrid of repeated and bit-packed runs, which holds levels and a dictionary's indexes.
//
// The bytes must be followed by kSlack more that can be read. All of it throws Doubt.

#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "cursor.h"

namespace tpuinput::parquet {

inline constexpr size_t kSlack = 64;

// Returns the places of the zeros among `count` levels of one bit.
std::vector<uint32_t> PlacesOfZeros(std::string_view runs, uint32_t count);

// Returns `count` levels, none above `most`, which is from 1 to 3. If all are that, it gives none.
std::vector<uint8_t> LevelsUnlessAll(std::string_view runs, uint32_t count, uint8_t most);

class IndexReader {
 public:
  IndexReader() = default;
  explicit IndexReader(std::string_view page);  // It starts with the indexes' width.

  // Writes the entries that the next `count` indexes name. With no `to`, it skips them.
  template <typename T>
  void Read(const T* dictionary, uint32_t entries, size_t count, T* to);

 private:
  Cursor in_;
  int width_ = 0;
  const char* packed_ = nullptr;  // Null in a repeated run.
  uint64_t repeated_ = 0, used_ = 0, length_ = 0;
};

}  // namespace tpuinput::parquet
