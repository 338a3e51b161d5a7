// What is done about a partition that passes its limits: dropping, or splitting into minibatches.
#pragma once

#include <array>
#include <cstdint>

#include "pack.h"
#include "scratch.h"

namespace tpuinput {

using MinibatchEnds = std::array<uint8_t, kNumBuckets>;

// Depends on the id's place in its stack alone, so all hosts put an id in the same bucket.
inline uint32_t BucketOf(uint32_t owner, uint32_t local_row) {
  uint32_t hash = local_row * 0x9E3779B1u + owner * 0x7F4A7C15u;
  hash = (hash ^ hash >> 15) * 0x85EBCA6Bu;
  return hash >> 26;
}

inline bool Overflows(const Run& run, const Stack& stack) {
  return run.size > stack.max_ids || run.unique > stack.max_unique_ids;
}

// Keeps the longest start of the run that is within the limits. Returns the ids cut.
uint32_t CutToLimits(const Entries& entries, const Stack& stack, Run& run);

// Lowers `max_ends` to what this run allows, and notes its fullest bucket in `stats`.
void LimitMinibatchEnds(const Entries& entries, const Run& run, const Stack& stack,
                        uint32_t local_bits, MinibatchEnds& max_ends, Stats& stats);

// Copies sorted entries to `to`, minibatch by minibatch, and returns where each minibatch ends.
std::array<uint32_t, kNumBuckets> GroupByMinibatch(const Entries& from, uint32_t count,
                                                   uint32_t local_bits, uint64_t cuts,
                                                   const Entries& to);

}  // namespace tpuinput
