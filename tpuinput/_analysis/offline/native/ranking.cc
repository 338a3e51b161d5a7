#include "ranking.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

namespace tpuinput::cells {

std::vector<int32_t> RankWords(const Column& words, const int64_t* counts, int64_t min_count) {
  struct Entry {
    int64_t count;
    uint64_t head;  // Big-endian, so that it orders as the bytes do.
    int32_t number;
  };
  std::vector<Entry> entries;
  const auto is_kept = [&](int64_t count) { return count >= min_count; };
  entries.reserve(std::count_if(counts, counts + words.num_cells, is_kept));
  for (int32_t i = 0; i < words.num_cells; ++i) {
    if (!is_kept(counts[i])) continue;
    uint64_t head = 0;
    words.at(i).copy(reinterpret_cast<char*>(&head), sizeof(head));
    entries.push_back({counts[i], __builtin_bswap64(head), i});
  }
  std::sort(entries.begin(), entries.end(), [&](const Entry& a, const Entry& b) {
    if (a.count != b.count) return a.count > b.count;
    return a.head != b.head ? a.head < b.head : words.at(a.number) < words.at(b.number);
  });
  std::vector<int32_t> order(entries.size());
  for (size_t i = 0; i < order.size(); ++i) order[i] = entries[i].number;
  return order;
}

std::vector<int32_t> BalanceIds(const int64_t* counts, int64_t size, int64_t first_id,
                                const std::vector<int64_t>& loads) {
  const int64_t shards = static_cast<int64_t>(loads.size()), end = first_id + size;
  using Free = std::pair<int64_t, int64_t>;  // A shard's load, and its next id.
  std::priority_queue<Free, std::vector<Free>, std::greater<>> least;
  for (int64_t id = first_id; id < std::min(first_id + shards, end); ++id) {
    least.emplace(loads[id % shards], id);
  }
  std::vector<int32_t> ids(size);
  for (int64_t i = 0; i < size; ++i) {
    const auto [load, id] = least.top();
    least.pop();
    ids[i] = static_cast<int32_t>(id);
    if (id + shards < end) least.emplace(load + counts[i], id + shards);
  }
  return ids;
}

}  // namespace tpuinput::cells
