#include "summary.h"

#include <algorithm>
#include <array>

#include "widest.h"

namespace tpuinput {
namespace {

constexpr size_t kSampledIds = 256;  // A sample has under twice as many.
constexpr size_t kRun = 1 << 16;     // Ids that are counted in 32 bits, which vectorizes.

// Returns at most two ids, the commoner first.
std::vector<int32_t> CommonestOfSample(const int32_t* ids, size_t size) {
  struct Seen {
    int32_t id;
    uint32_t count;
  };
  const auto is_commoner = [](Seen a, Seen b) {
    return a.count != b.count ? a.count > b.count : a.id < b.id;
  };
  std::array<Seen, 4 * kSampledIds> table = {};
  Seen first = {}, second = {};
  // An odd step meets every place of rows whose width is a power of two.
  for (size_t at = 0, step = size / kSampledIds | 1; at < size; at += step) {
    size_t slot = (static_cast<uint32_t>(ids[at]) * 0x9E3779B1u >> 16) % table.size();
    while (table[slot].count && table[slot].id != ids[at]) slot = (slot + 1) % table.size();
    const Seen seen = table[slot] = {ids[at], table[slot].count + 1};
    if (!is_commoner(seen, second)) continue;
    if (!is_commoner(seen, first)) {
      second = seen;
    } else {
      if (seen.id != first.id) second = first;
      first = seen;
    }
  }
  std::vector<int32_t> found;
  for (const Seen seen : {first, second}) {
    if (seen.count) found.push_back(seen.id);
  }
  return found;
}

IdSummary Scan(const int32_t* ids, size_t size, const std::vector<int32_t>& common) {
  const int32_t first = common.front(), second = common.back();
  int32_t least = first, most = first;
  uint64_t firsts = 0, seconds = 0;
  for (size_t start = 0; start < size; start += kRun) {
    uint32_t firsts_in_run = 0, seconds_in_run = 0;
    for (size_t at = start, stop = std::min(size, start + kRun); at < stop; ++at) {
      least = std::min(least, ids[at]);
      most = std::max(most, ids[at]);
      firsts_in_run += ids[at] == first;
      seconds_in_run += ids[at] == second;
    }
    firsts += firsts_in_run, seconds += seconds_in_run;
  }
  IdSummary summary = {least, most, {{first, firsts}, {second, seconds}}};
  summary.common.resize(common.size());
  return summary;
}

}  // namespace

IdSummary Summarize(const int32_t* ids, size_t size) {
  if (size == 0) return {};
  const std::vector<int32_t> common = CommonestOfSample(ids, size);
  return WithWidestVectors([&] { return Scan(ids, size, common); });
}

void AddOwnerLoads(const int32_t* ids, size_t size, int64_t* loads, size_t num_owners) {
  // Neighbours count apart, or each would wait for the last one's store to a common owner.
  constexpr size_t kWays = 4;
  std::vector<int64_t> counts(kWays * num_owners);
  const size_t last_owner = num_owners - 1;
  size_t at = 0;
  for (; at + kWays <= size; at += kWays) {
    for (size_t way = 0; way < kWays; ++way) ++counts[(ids[at + way] & last_owner) * kWays + way];
  }
  for (; at < size; ++at) ++loads[ids[at] & last_owner];
  for (size_t i = 0; i < counts.size(); ++i) loads[i / kWays] += counts[i];
}

}  // namespace tpuinput
