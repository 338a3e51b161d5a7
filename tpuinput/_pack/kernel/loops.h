// The loops that touch every id. vector/ compiles them for each Path, and all give the same bits.
#pragma once

#include <cstdint>

#include "pack.h"
#include "scratch.h"

#define TPUINPUT_INLINE inline __attribute__((always_inline))
#define TPUINPUT_INLINE_LAMBDA __attribute__((always_inline))

namespace tpuinput {

// Rows that are one sample each, and keep all their ids.
struct Rows {
  const int64_t* offsets;  // From the first row's. Null if each has `width` ids.
  uint64_t width;
  uint64_t begin, end;  // Their ids, in the input.
  uint32_t count, max_length, first_sample;
  Combiner combiner;
  float* scales;  // Optional, from the first row's.
};

// One group's ids, and how they become entries. An item is a key's last bits above `low_bits` of
// its low, which counts from `first_low`. Those bits can hold its sample too.
struct Sorting {
  // With no sources, the keys wait where their entries will be: in Entries::keys, and with their
  // lows in Entries::samples.
  const Source* sources = nullptr;
  uint32_t num_sources = 0;
  uint32_t count = 0;
  uint32_t key_bits = 0, local_bits = 0;
  uint32_t first_key = 0;  // Added to every key.
  uint32_t low_bits = 0, first_low = 0, first_sample = 0;
  uint32_t first_entry = 0;         // Added to every Run::begin.
  float scale = 1;                  // Without weights, a gain is this times its number of ids.
  const Weighted* pairs = nullptr;  // With weights, by position.
  const float* scales = nullptr;    // Optional: Scratch::scales.
};

// Whether one pass of the sort leaves items of 32 bits. If not, the keys must be made first.
inline bool FitsOnePass(const Sorting& sorting) {
  return sorting.key_bits + sorting.low_bits <= 32 + kMaxDigitBits;
}

struct Sorted {
  bool clean = true;   // If not, a source had an id outside its table, and the rest is of no use.
  bool finite = true;  // Whether all gains are.
  uint32_t entries = 0, runs = 0;
  EntryFormat format{};
};

// The entries of one minibatch.
struct Partitions {
  Entries entries;
  uint32_t num_entries;        // With those that were dropped.
  const EntryFormat* formats;  // By group.
  const Piece* pieces;         // Null if there is one group.
  const Run* runs;
  uint32_t num_runs;
};

// One task's place in the buffers, for one minibatch. Positions count from these arrays.
struct Destination {
  int32_t* row_pointers;
  int32_t* embedding_ids;
  int32_t* sample_ids;
  float* gains;
  uint32_t first_pointer, end_pointer;  // Those that are this task's to write.
  uint32_t capacity;  // A multiple of kAlignment. What lies past it is not written.
  bool stream;        // Whether the output is too large to be worth keeping in the cache.
  float gap_gain;
};

// Each may write to the slack after the scratch arrays that it fills, and use Scratch::spare.
struct Loops {
  // Both return false if an id needs cleaning; the keys are then of no use.
  bool (*keys_from_32)(const uint32_t* ids, uint32_t count, const KeyRule& rule, uint32_t* keys);
  bool (*keys_from_64)(const uint64_t* ids, uint32_t count, const KeyRule& rule, uint32_t* keys);
  // Fills the samples and the scales. Rows of one width need no samples. Returns false if a row is
  // too long, or the offsets are unsound.
  bool (*number_rows)(const Rows& rows, uint32_t* samples);
  // Does what `number_rows` does, with weights that start at the first row's. Null stands for all
  // 1. It also returns false if a weight is not finite.
  bool (*pair_rows)(const Rows& rows, const float* weights, Weighted* pairs);
  void (*pair_up)(const uint32_t* samples, const float* weights, uint32_t count, Weighted* pairs);
  // Keeps the ids with keys from `first` to `last`, less `first`, and returns their number.
  uint32_t (*keep_keys)(uint32_t* keys, uint32_t* lows, uint32_t count, uint32_t first,
                        uint32_t last);
  // Makes an entry of each distinct key and sample, in their order, and describes their partitions.
  Sorted (*sort_and_merge)(const Sorting& sorting, const Scratch& scratch, const Entries& entries,
                           Run* runs);
  // Describes the partitions among plain, sorted entries, and returns their number.
  uint32_t (*find_runs)(const uint32_t* keys, uint32_t begin, uint32_t end, uint32_t local_bits,
                        const Scratch& scratch, Run* runs);
  // Writes the runs from `position` on, with their pointers, and returns the padded end.
  uint32_t (*write)(const Partitions& from, const Scratch& scratch, const Destination& to,
                    uint32_t position);
  // Fills from `position` to the capacity as a gap.
  void (*fill_gap)(const Destination& to, uint32_t position);
};

// Null where the CPU or the build lacks the instructions.
const Loops* PortableLoops();
const Loops* Avx2Loops();
const Loops* Avx512Loops();

inline uint64_t Padded(uint64_t entries) { return (entries + kAlignment - 1) & ~uint64_t{7}; }

inline uint32_t BitWidth(uint64_t value) { return value == 0 ? 0 : 64 - __builtin_clzll(value); }

}  // namespace tpuinput
