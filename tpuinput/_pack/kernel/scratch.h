// One thread's working memory, and the data that passes between the stages of a task.
//
// A task is one stack on one SparseCore or, to spread a large one over threads, the part of it that
// some of the owners get. Its stages are:
//   collect  ids -> keys and sample ids, cleaned and checked
//   sort     -> entries in buffer order, one for each distinct key and sample
//   runs     -> one for each partition, held to the limits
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

struct Entries {
  uint32_t* keys;
  uint32_t* samples;
  float* gains;
  uint32_t* counts;  // The ids that each merges. Null unless entries may be dropped.

  Entries From(size_t first) const {
    return {keys + first, samples + first, gains + first, counts ? counts + first : nullptr};
  }
};

struct Weighted {
  uint32_t sample;
  uint32_t weight;  // The bits of a float.
};

// A partition that is not empty.
struct Run {
  uint32_t owner;
  uint32_t begin;  // Its first entry.
  uint32_t size;
  uint32_t unique;
};

struct ScratchSize {
  size_t ids = 0;
  size_t weighted_ids = 0;
  size_t scales = 0;
  size_t runs = 0;
  size_t groups = 0;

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
  double* totals;
  float* scales;  // For each sample: with weights its divisor, and without them 1 over it.
  Run* runs;
  Run* group_runs;
  uint32_t* counters;
  uint32_t* group_cursors;

 private:
  template <typename T>
  T* Carve(size_t count);

  Block block_;
  size_t used_ = 0;
};

}  // namespace tpuinput
