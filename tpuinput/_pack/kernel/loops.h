// The loops that touch every id. vector/ compiles them for each Path, and all give the same bits.
#pragma once

#include <cstdint>

#include "pack.h"
#include "scratch.h"

#define TPUINPUT_INLINE inline __attribute__((always_inline))

namespace tpuinput {

// How one feature's ids become keys.
struct KeyRule {
  KeyFormat format;
  uint32_t rotation;
  uint32_t row_offset;
  uint32_t limit;    // Ids from here up need cleaning.
  uint32_t padding;  // So does this one. At least `limit` if there is none in the table.
};

// Rows that are one sample each, and keep all their ids.
struct Rows {
  const int64_t* offsets;  // From the first row's. Null if each has `width` ids.
  uint64_t width;
  uint64_t begin, end;  // Their ids, in the input.
  uint32_t count, max_length, first_sample;
  Combiner combiner;
  uint32_t* samples;  // This and the next start at the first row's ids.
  float* weights;     // Optional.
  float* scales;      // Optional, from the first row's.
};

// The ids to sort wait where their entries will be: in Entries::keys, and with a "low" each in
// Entries::samples. That is the id's sample, or with weights its position. The lows never fall.
struct Sorting {
  uint32_t count;
  uint32_t key_bits;
  uint32_t first_key;     // Added to every key.
  float scale;            // Without weights, a gain is this times the entry's number of ids.
  const Weighted* pairs;  // With weights, by position.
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
  bool (*all_finite)(const float* values, uint64_t count);
  // Returns false if one is not finite.
  bool (*copy_weights)(const float* from, uint32_t count, float* to);
  // Fills the samples, and scales. Returns false if a row is too long, or the offsets
  // are unsound.
  bool (*number_rows)(const Rows& rows);
  // Moves the samples and the weights into pairs, and puts positions in the former's place.
  void (*pair_up)(uint32_t* samples, const float* weights, uint32_t count, Weighted* pairs);
  // Keeps the ids with keys from `first` to `last`, less `first`, and returns their number.
  uint32_t (*keep_keys)(uint32_t* keys, uint32_t* lows, uint32_t count, uint32_t first,
                        uint32_t last);
  // Makes an entry of each distinct key and sample, in their order, and returns their number.
  uint32_t (*sort_and_merge)(const Sorting& sorting, const Scratch& scratch,
                             const Entries& entries);
  // Multiplies each gain by its sample's scale, or with `divide` divides it.
  void (*scale_gains)(const Entries& entries, uint32_t count, const float* scales, bool divide);
  // Describes the partitions among sorted keys, and returns their number.
  uint32_t (*find_runs)(const uint32_t* keys, uint32_t count, uint32_t local_bits,
                        const Scratch& scratch, Run* runs);
  // Writes the runs from `position` on, with their pointers, and returns the padded end.
  uint32_t (*write)(const Entries& entries, const Run* runs, uint32_t num_runs, uint32_t local_bits,
                    const Scratch& scratch, const Destination& to, uint32_t position);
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
