// What it takes to tell which rows the pages of a Parquet column hold, with no value decoded.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tpuinput::parquet {

struct ThriftIntegers {
  int64_t size = -1;                         // Of the struct. It is -1 if that is cut or malformed.
  std::vector<std::vector<int64_t>> values;  // For each path, all that the struct has there.
};

// Reads the struct, in Thrift's compact protocol, that `data` starts with. A path has a byte for
// each field's id, and passes through lists: 0x0501 is field 1 of each struct in field 5.
// A bool counts as 0 or 1.
void FindIntegers(std::string_view data, const std::vector<uint64_t>& paths, ThriftIntegers& found);

// Returns the first `size` bytes of what `data` holds in Snappy's raw format, or fewer if it is
// cut or malformed. Snappy itself only decompresses all or nothing.
std::string SnappyHead(std::string_view data, size_t size);

// Returns how many of the first `count` levels are 0, or -1 if there are fewer. They are `width`
// bits each, from 1 to 8, in Parquet's hybrid of repeated and bit-packed runs.
int64_t CountZeroLevels(std::string_view levels, int width, int64_t count);

}  // namespace tpuinput::parquet
