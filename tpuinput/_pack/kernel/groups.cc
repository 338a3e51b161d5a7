#include "groups.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace tpuinput {
namespace {

// The fewest ids, on average, in one table's share of one partition.
constexpr uint64_t kLeastPiece = 48;

uint64_t LastRow(const Feature& feature, uint32_t shard_bits) {
  return uint64_t{feature.row_offset} + ((feature.vocabulary_size - 1) >> shard_bits);
}

Group MakeGroup(const Stack& stack, std::vector<uint32_t> features, uint32_t row_offset,
                uint32_t shard_bits) {
  uint64_t last_row = 0, last_owner = 0;
  for (const uint32_t place : features) {
    const Feature& feature = stack.features[place];
    last_row = std::max(last_row, LastRow(feature, shard_bits) - row_offset);
    last_owner = std::max(last_owner, uint64_t{feature.rotation} + feature.vocabulary_size - 1);
  }
  const uint32_t local_bits = BitWidth(last_row);
  const uint32_t key_bits = local_bits + std::min(shard_bits, BitWidth(last_owner));
  return {std::move(features), row_offset, {shard_bits, local_bits, key_bits}};
}

}  // namespace

Group WholeStack(const Stack& stack, uint32_t num_shards) {
  std::vector<uint32_t> all(stack.features.size());
  std::iota(all.begin(), all.end(), 0);
  return MakeGroup(stack, std::move(all), 0, BitWidth(num_shards - 1));
}

std::vector<Group> ChooseGroups(const Stack& stack, const Group& whole, uint64_t ids_per_task) {
  const uint32_t shard_bits = whole.format.shard_bits;
  const uint64_t most_groups = (ids_per_task >> shard_bits) / kLeastPiece;
  // A stack whose keys one pass can sort gains nothing.
  if (most_groups < 2 || stack.features.size() < 2 || whole.format.key_bits <= kMaxDigitBits) {
    return {whole};
  }
  std::map<uint32_t, std::vector<uint32_t>> tables;
  for (const uint32_t place : whole.features) {
    tables[stack.features[place].row_offset].push_back(place);
  }
  if (tables.size() < 2 || tables.size() > most_groups) return {whole};
  std::vector<Group> groups;
  uint64_t first_free_row = 0;
  for (const auto& [row_offset, features] : tables) {
    if (row_offset < first_free_row) return {whole};
    for (const uint32_t place : features) {
      first_free_row = std::max(first_free_row, LastRow(stack.features[place], shard_bits) + 1);
    }
    groups.push_back(MakeGroup(stack, features, row_offset, shard_bits));
  }
  return groups;
}

uint32_t ListPieces(size_t num_groups, uint32_t num_shards, const Run* group_runs,
                    uint32_t* cursors, Piece* pieces, Run* runs) {
  uint32_t num_runs = 0, size = 0;
  for (uint32_t owner = 0; owner < num_shards; ++owner) {
    Run joined = {owner, size, 0, 0};
    for (uint32_t g = 0; g < num_groups; ++g) {
      uint32_t& next = cursors[2 * g];
      if (next == cursors[2 * g + 1] || group_runs[next].owner != owner) continue;
      const Run run = group_runs[next++];
      *pieces++ = {g, run.begin, run.size};
      size += run.size, joined.size += run.size, joined.unique += run.unique;
    }
    if (joined.size != 0) runs[num_runs++] = joined;
  }
  return num_runs;
}

void JoinPieces(const Partitions& from, uint32_t local_bits, const Entries& to) {
  const Piece* pieces = from.pieces;
  for (const Run* run = from.runs; run != from.runs + from.num_runs; ++run) {
    for (uint32_t done = 0; done < run->size;) {
      const Piece piece = NextPiece(*run, pieces);
      const EntryFormat format = from.formats[piece.group];
      const Entries source = from.entries.From(piece.begin), target = to.From(run->begin + done);
      const uint32_t* const samples = format.packed ? source.keys : source.samples;
      const uint32_t first_key = (run->owner << local_bits) + format.first_row;
      for (size_t i = 0; i < piece.size; ++i) {
        target.keys[i] = (source.keys[i] >> format.row_shift & format.row_mask) + first_key;
        target.samples[i] = (samples[i] & format.sample_mask) + format.first_sample;
      }
      std::copy_n(source.gains, piece.size, target.gains);
      if (to.counts != nullptr) std::copy_n(source.counts, piece.size, target.counts);
      done += piece.size;
    }
  }
}

}  // namespace tpuinput
