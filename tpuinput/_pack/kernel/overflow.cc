#include "overflow.h"

#include <algorithm>
#include <numeric>

namespace tpuinput {
namespace {

uint32_t BucketOfKey(uint32_t key, uint32_t local_bits) {
  return BucketOf(key >> local_bits, key & ((1u << local_bits) - 1));
}

}  // namespace

uint32_t CutToLimits(const Entries& entries, const Stack& stack, Run& run) {
  const uint32_t* keys = entries.keys + run.begin;
  const uint32_t most = std::min(run.size, stack.max_ids);
  uint32_t size = 1;
  for (uint32_t unique = 1; size < most; ++size) {
    unique += keys[size] != keys[size - 1];
    if (unique > stack.max_unique_ids) break;
  }
  const uint32_t* counts = entries.counts + run.begin;
  const uint32_t cut = std::accumulate(counts + size, counts + run.size, 0u);
  run.size = size;
  return cut;
}

void LimitMinibatchEnds(const Entries& entries, const Run& run, const Stack& stack,
                        uint32_t local_bits, MinibatchEnds& max_ends, Stats& stats) {
  // Element b + 1 counts bucket b at first, and then buckets 0 to b.
  std::array<uint32_t, kNumBuckets + 1> ids{}, unique{};
  uint32_t previous = ~0u;
  for (uint32_t i = run.begin; i < run.begin + run.size; ++i) {
    const uint32_t key = entries.keys[i], bucket = BucketOfKey(key, local_bits);
    ++ids[bucket + 1];
    unique[bucket + 1] += key != previous;
    previous = key;
  }
  stats.bucket_ids =
      std::max<uint64_t>(stats.bucket_ids, *std::max_element(ids.begin(), ids.end()));
  stats.bucket_unique_ids =
      std::max<uint64_t>(stats.bucket_unique_ids, *std::max_element(unique.begin(), unique.end()));
  std::partial_sum(ids.begin(), ids.end(), ids.begin());
  std::partial_sum(unique.begin(), unique.end(), unique.begin());
  for (uint32_t begin = 0, end = 0; begin < kNumBuckets; ++begin) {
    end = std::max(begin, end);
    while (end < kNumBuckets && ids[end + 1] - ids[begin] <= stack.max_ids &&
           unique[end + 1] - unique[begin] <= stack.max_unique_ids) {
      ++end;
    }
    max_ends[begin] = std::min<uint32_t>(max_ends[begin], end);
  }
}

std::array<uint32_t, kNumBuckets> GroupByMinibatch(const Entries& from, uint32_t count,
                                                   uint32_t local_bits, uint64_t cuts,
                                                   const Entries& to) {
  std::array<uint8_t, kNumBuckets> minibatch_of_bucket;
  for (uint32_t bucket = 0, minibatch = 0; bucket < kNumBuckets; ++bucket) {
    minibatch_of_bucket[bucket] = minibatch;
    minibatch += cuts >> bucket & 1;
  }
  const auto minibatch_of = [&](size_t i) {
    return minibatch_of_bucket[BucketOfKey(from.keys[i], local_bits)];
  };
  std::array<uint32_t, kNumBuckets> ends{};
  for (size_t i = 0; i < count; ++i) ++ends[minibatch_of(i)];
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), 0u);
  for (size_t i = 0; i < count; ++i) {
    const size_t place = ends[minibatch_of(i)]++;
    to.keys[place] = from.keys[i];
    to.samples[place] = from.samples[i];
    to.gains[place] = from.gains[i];
    if (to.counts != nullptr) to.counts[place] = from.counts[i];
  }
  return ends;
}

}  // namespace tpuinput
