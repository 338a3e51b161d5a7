#include "simple_packer.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "overflow.h"
#include "random_case.h"

#define EXPECT(condition) \
  ((condition) ? void()   \
               : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::abort()))

namespace tpuinput::testing {
namespace {

struct Entry {
  double gain = 0;
  uint64_t ids = 0;
};
using Partition = std::map<std::pair<uint32_t, uint32_t>, Entry>;       // By local row and sample.
using Partitions = std::map<std::pair<uint32_t, uint32_t>, Partition>;  // By minibatch and owner.
using Pairs = std::vector<std::pair<uint32_t, double>>;                 // Ids and weights.

struct Expected {
  bool bad = false;
  std::vector<double> output;  // The gains' gaps are NaN.
  std::vector<Stats> stats;
  MinibatchEnds max_ends;
};

Pairs CleanRow(const Case& c, const Feature& feature, uint64_t row, Stats& stats, bool& bad) {
  Pairs pairs;
  if (!c.mask.empty() && !c.mask[row]) return pairs;
  const Column& column = c.columns[feature.input];
  const auto offset = [&](uint64_t r) -> uint64_t {
    return column.offsets.empty() ? r * c.request.inputs[feature.input].width : column.offsets[r];
  };
  const __int128 size = feature.vocabulary_size;
  const __int128 padding =
      feature.padding_id - (__int128{feature.padding == Padding::kNegative} << 64);
  for (uint64_t i = offset(row); i < offset(row + 1); ++i) {
    const double weight = column.weights.empty() ? 1 : column.weights[i];
    __int128 id = column.ids[i];
    bad |= !std::isfinite(weight);
    if (feature.padding != Padding::kNone && id == padding) continue;
    if (feature.on_invalid == OnInvalid::kMod) id = (id % size + size) % size;
    if (id >= 0 && id < size) {
      pairs.emplace_back(id, weight);
    } else {
      bad |= feature.on_invalid == OnInvalid::kError;
      ++stats.invalid_ids;
    }
  }
  for (; feature.max_length != 0 && pairs.size() > feature.max_length; ++stats.truncated_ids) {
    bad |= feature.truncate == Truncate::kError;
    pairs.erase(feature.truncate == Truncate::kKeepLast ? pairs.begin() : pairs.end() - 1);
  }
  return pairs;
}

void AddSample(const Case& c, const Feature& feature, uint32_t sample, const Pairs& pairs,
               Partitions& partitions) {
  double sum = 0, squares = 0;
  for (const auto& [id, weight] : pairs) sum += weight, squares += weight * weight;
  const double divisors[] = {1, sum, std::sqrt(squares)};
  const double divisor = divisors[static_cast<int>(feature.combiner)];
  for (const auto& [id, weight] : pairs) {
    const uint32_t owner = (id + feature.rotation) % c.setup.num_shards;
    const uint32_t local_row = id / c.setup.num_shards + feature.row_offset;
    uint32_t minibatch = 0;
    for (uint32_t b = 0; b < BucketOf(owner, local_row); ++b) minibatch += c.request.cuts >> b & 1;
    Entry& entry = partitions[{minibatch, owner}][{local_row, feature.sample_offset + sample}];
    entry.gain += divisor == 0 ? 0 : weight / divisor;
    ++entry.ids;
  }
}

Partitions Collect(const Case& c, const Stack& stack, uint32_t sparsecore, Stats& stats,
                   bool& bad) {
  Partitions partitions;
  for (const Feature& feature : stack.features) {
    const uint32_t rows = feature.rows / (c.setup.cores * c.setup.sparsecores_per_core);
    for (uint32_t row = 0; row < rows; ++row) {
      const Pairs pairs = CleanRow(c, feature, sparsecore * rows + row, stats, bad);
      if (!feature.sequence) AddSample(c, feature, row, pairs, partitions);
      for (uint32_t i = 0; feature.sequence && i < pairs.size(); ++i) {
        AddSample(c, feature, row * feature.max_length + i, {pairs[i]}, partitions);
      }
    }
  }
  return partitions;
}

void LimitMinibatchEnds(const Stack& stack, uint32_t owner, const Partition& partition,
                        MinibatchEnds& max_ends) {
  uint64_t ids[kNumBuckets] = {};
  std::set<uint32_t> rows[kNumBuckets];
  for (const auto& [place, entry] : partition) {
    ++ids[BucketOf(owner, place.first)];
    rows[BucketOf(owner, place.first)].insert(place.first);
  }
  for (uint32_t begin = 0; begin < kNumBuckets; ++begin) {
    for (uint64_t end = begin, total = 0, unique = 0; end < max_ends[begin]; ++end) {
      total += ids[end], unique += rows[end].size();
      if (total > stack.max_ids || unique > stack.max_unique_ids) max_ends[begin] = end;
    }
  }
}

// Measures the partitions, and takes out what dropping would.
void Measure(const Case& c, const Stack& stack, Partitions& partitions, Stats& stats,
             MinibatchEnds& max_ends) {
  uint64_t padded = 0;
  for (auto& [which, partition] : partitions) {
    std::set<uint32_t> rows;
    Partition kept;
    for (const auto& [place, entry] : partition) {
      rows.insert(place.first);
      if (!c.setup.drop || (kept.size() < stack.max_ids && rows.size() <= stack.max_unique_ids)) {
        kept[place] = entry;
      } else {
        stats.over_limits += entry.ids;
      }
    }
    stats.max_ids = std::max<uint64_t>(stats.max_ids, partition.size());
    stats.max_unique_ids = std::max<uint64_t>(stats.max_unique_ids, rows.size());
    padded += (partition.size() + 7) / 8 * 8;
    if (c.request.find_max_ends &&
        (partition.size() > stack.max_ids || rows.size() > stack.max_unique_ids)) {
      LimitMinibatchEnds(stack, which.second, partition, max_ends);
    }
    partition = kept;
  }
  stats.max_padded_total = std::max(stats.max_padded_total, padded);
}

void PackCore(const Case& c, const Stack& stack, uint32_t core, Stats& stats, Expected& expected) {
  const Setup& setup = c.setup;
  const uint32_t owners = std::max(setup.num_shards, 8u), per_core = setup.sparsecores_per_core;
  const uint64_t num_pointers = per_core * owners * (setup.contiguous ? 64 : 1);
  double* const output = expected.output.data();
  double* pointer = output + stack.row_pointers_at + core * num_pointers;
  double* const pointers_end = pointer + num_pointers;
  const uint64_t base = core * stack.buffer_size;
  std::fill_n(output + stack.gains_at + base, stack.buffer_size, NAN);
  const uint64_t capacity = stack.buffer_size / (setup.contiguous ? 1 : per_core);
  uint64_t position = 0;
  for (uint32_t place = 0; place < per_core; ++place) {
    Partitions partitions = Collect(c, stack, core * per_core + place, stats, expected.bad);
    Measure(c, stack, partitions, stats, expected.max_ends);
    const uint64_t origin = base + (setup.contiguous ? 0 : place * capacity);
    if (!setup.contiguous) position = 0;
    for (int minibatch = 0; minibatch <= __builtin_popcountll(c.request.cuts); ++minibatch) {
      for (uint32_t owner = 0; owner < owners; ++owner) {
        const auto found = partitions.find({minibatch, owner});
        for (const auto& [at, entry] : found == partitions.end() ? Partition() : found->second) {
          if (position == capacity) {
            ++stats.over_buffer;
            continue;
          }
          output[stack.embedding_ids_at + origin + position] = at.first;
          output[stack.sample_ids_at + origin + position] = at.second;
          output[stack.gains_at + origin + position++] = entry.gain;
        }
        *pointer++ = position;
        position = (position + 7) / 8 * 8;
      }
    }
  }
  std::fill(pointer, pointers_end, position);
}

Expected PackSimply(const Case& c) {
  Expected expected;
  expected.output.assign(c.request.output_size, kGapId);
  expected.max_ends.fill(kNumBuckets);
  for (const Stack& stack : c.setup.stacks) {
    Stats& stats = expected.stats.emplace_back();
    for (uint32_t core = 0; core < c.setup.cores; ++core) PackCore(c, stack, core, stats, expected);
  }
  return expected;
}

auto Fields(const Stats& s) {
  return std::tie(s.max_ids, s.max_unique_ids, s.max_padded_total, s.invalid_ids, s.truncated_ids,
                  s.over_limits, s.over_buffer);
}

void Compare(const Case& c, const Expected& expected, const Result& result, const int32_t* output) {
  EXPECT(result.status == (expected.bad ? Status::kBadValue : Status::kOk));
  if (expected.bad) return;
  EXPECT(result.max_ends == expected.max_ends);
  for (size_t s = 0; s < c.setup.stacks.size(); ++s) {
    const Stack& stack = c.setup.stacks[s];
    EXPECT(Fields(result.stats[s]) == Fields(expected.stats[s]));
    EXPECT(std::equal(output + stack.row_pointers_at, output + stack.gains_at,
                      expected.output.begin() + stack.row_pointers_at));
    for (uint64_t i = stack.gains_at; i < stack.gains_at + c.setup.cores * stack.buffer_size; ++i) {
      float gain;
      std::memcpy(&gain, output + i, sizeof gain);
      const double want = expected.output[i];
      EXPECT(std::isnan(want) ? std::isnan(gain)
                              : std::abs(gain - want) <= 1e-6 * std::abs(want) + 1e-9);
    }
  }
}

}  // namespace

Status CheckCase(const uint8_t* bytes, size_t size) {
  Case c(bytes, size);
  const Expected expected = c.damaged ? Expected() : PackSimply(c);
  const size_t output_bytes = c.request.output_size * sizeof(int32_t);
  const std::unique_ptr<void, decltype(&std::free)> output(std::aligned_alloc(32, output_bytes),
                                                           std::free);
  c.request.output = static_cast<int32_t*>(output.get());
  c.request.ids_per_thread = 1;
  Result result;
  std::string first;
  for (const Path path : {Path::kPortable, Path::kAvx2, Path::kAvx512}) {
    if (path > WidestPath()) break;
    // With more threads than tasks, those are cut into parts.
    for (const uint32_t threads : {1u, size != 0 && bytes[size / 2] % 2 ? 3u : 24u}) {
      std::memset(output.get(), 0xAB, output_bytes);
      c.request.path = path;
      // Damage can make two stacks write the same words, which on threads would be a race.
      c.request.num_threads = c.damaged ? 1 : threads;
      result = Pack(c.setup, c.request);
      if (c.damaged) break;
      Compare(c, expected, result, c.request.output);
      const std::string_view bits(static_cast<const char*>(output.get()), output_bytes);
      if (first.empty()) first = bits;
      EXPECT(expected.bad || bits == first);
    }
  }
  return result.status;
}

}  // namespace tpuinput::testing
