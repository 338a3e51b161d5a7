// Reads any bytes as a setup and a batch, sound or not, for the tests and the fuzzer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "pack.h"

namespace tpuinput::testing {

// Each array has its exact size, so that AddressSanitizer sees a read past its end.
struct Column {
  std::vector<__int128> ids;  // The true values of `narrow` or `wide`.
  std::vector<uint32_t> narrow;
  std::vector<uint64_t> wide;
  std::vector<float> weights;
  std::vector<int64_t> offsets;
};

struct Case {
  Case(const uint8_t* bytes, size_t size);
  Case(const Case&) = delete;

  Setup setup;
  Request request;  // Points into `columns` and `mask`. It has an output size, but no output.
  std::vector<Column> columns;
  std::vector<uint8_t> mask;
  bool damaged = false;  // A size or an offset was overwritten, so any status will do.
};

}  // namespace tpuinput::testing
