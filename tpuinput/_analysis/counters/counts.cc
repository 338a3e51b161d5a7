#include "counts.h"

namespace tpuinput {

uint32_t BinOf(uint64_t count) {
  if (count <= 32) return count - 1;
  const uint32_t shift = 59 - __builtin_clzll(count - 1);
  return 16 * shift + ((count - 1) >> shift);
}

uint64_t LargestIn(uint32_t bin) {
  return bin < 32 ? bin + 1 : uint64_t{bin % 16 + 17} << (bin / 16 - 1);
}

void WindowCounts::NoteLongestRow(uint32_t length) {
  const size_t width = num_owners + 1;
  histogram.resize((BinOf(length) + 2) * width);
  while (line_starts.size() <= length)
    line_starts.push_back((BinOf(line_starts.size()) + 1) * width);
  longest_row = length;
}

}  // namespace tpuinput
