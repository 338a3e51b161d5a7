// One thread's working memory, and the data that passes between the stages of a task.
//
// A task is one stack on one SparseCore or, to spread a large one over threads, the part of it that
// some of the owners get. Its stages are:
//   collect  rows -> samples, scales and weights; and keys, if the ids need cleaning
//   sort     -> entries, one for each distinct key and sample, and a run for each partition
//   fit      -> runs held to the limits
//   write    -> the buffers
#pragma once

#include <cstddef>
#include <cstdint>

#include "block.h"

namespace tpuinput {

// Every scratch array may be read and written this many elements past its end, so that vector loops
// need no scalar tails.
inline constexpr size_t kSlack = 256;

inline constexpr uint32_t kMaxDigitBits = 14;  // The most that one pass of the sort orders by.

// A key is (owner << local_bits | local row), so sorting keys groups them by partition.
struct KeyFormat {
  uint32_t shard_bits;
  uint32_t local_bits;
  uint32_t key_bits;  // No key has a higher bit set. At most 31.
};

// How one feature's ids become keys.
struct KeyRule {
  KeyFormat format;
  uint32_t rotation;
  uint32_t row_offset;
  uint32_t limit;    // Ids from here up need cleaning.
  uint32_t padding;  // So does this one. At least `limit` if there is none in the table.
};

// Ids for the sort to read. Each has a "low": its sample, or with weights its position in the task.
// The lows never fall.
struct Source {
  const void* ids;
  bool narrow;  // Whether they have 32 bits, and not 64.
  uint32_t count;
  KeyRule rule;          // With no padding.
  const uint32_t* lows;  // If null, id i has the low first_low + i / width.
  uint32_t first_low, width;
};

// Keys that are made already, as ids that stay what they are.
inline Source SourceOfKeys(const uint32_t* keys, const uint32_t* lows, uint32_t count) {
  return {keys, true, count, {{0, 0, 0}, 0, 0, ~0u, ~0u}, lows, 0, 1};
}

// The arrays may also be read this many elements before their start.
inline constexpr size_t kEntriesLead = 16;

struct Entries {
  uint32_t* keys;
  uint32_t* samples;
  float* gains;
  uint32_t* counts;  // The ids that each merges. Null unless entries may be dropped.

  Entries From(size_t first) const {
    return {keys + first, samples + first, gains + first, counts ? counts + first : nullptr};
  }
};

// How to read entries. A plain entry has its key in Entries::keys, and its sample beside it. A
// packed one has both in the former, which saves a third of the memory. Its run knows its owner.
struct EntryFormat {
  bool packed;
  uint32_t row_shift, row_mask, first_row;  // Applied in this order, they give the local row.
  uint32_t sample_mask, first_sample;
};

inline EntryFormat PlainFormat(uint32_t local_bits) {
  return {false, 0, (1u << local_bits) - 1, 0, ~0u, 0};
}

struct Weighted {
  uint32_t sample;
  float weight;
};

// A partition that is not empty.
struct Run {
  uint32_t owner;
  uint32_t begin;  // Its first entry.
  uint32_t size;
  uint32_t unique;
};

// One group's entries in one partition.
struct Piece {
  uint32_t group;
  uint32_t begin, size;
};

// Takes the run's next piece from the list. With no list, a run is its only piece.
inline Piece NextPiece(const Run& run, const Piece*& pieces) {
  return pieces != nullptr ? *pieces++ : Piece{0, run.begin, run.size};
}

struct ScratchSize {
  size_t ids = 0;
  size_t weighted_ids = 0;
  size_t scales = 0;
  size_t runs = 0;
  size_t groups = 0;
  size_t features = 0;

  size_t Bytes() const;
};

class Scratch {
 public:
  explicit Scratch(const ScratchSize& size);
  ~Scratch();

  Entries entries;
  Entries other_entries;  // To reorder them into. The sort may use these too.
  uint32_t* spare[3];
  float* weights;
  Weighted* pairs;
  float* scales;  // For each sample: with weights its divisor, and without them 1 over it.
  Run* runs;
  Run* group_runs;
  Piece* pieces;
  EntryFormat* formats;  // By group.
  Source* sources;
  uint32_t* counters;
  uint32_t* group_cursors;

 private:
  template <typename T>
  T* Carve(size_t count);

  Block block_;
  size_t used_ = 0;
};

}  // namespace tpuinput
