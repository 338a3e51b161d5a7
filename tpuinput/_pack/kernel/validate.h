// The checks that make every later index safe, whatever the caller passed.
#pragma once

#include "pack.h"
#include "scratch.h"
#include "task.h"

namespace tpuinput {

bool IsSound(const Setup& setup, const Request& request);

// Checks one stack against its inputs and the output, cuts the inputs into slices, and raises
// `scratch` to what its tasks need.
Status Prepare(const Setup& setup, const Request& request, const Stack& stack, StackWork& work,
               ScratchSize& scratch);

// The row pointers of one SparseCore in one minibatch, and of one core in all.
inline uint32_t PointersPerSegment(const Setup& setup) {
  return std::max(setup.num_shards, kAlignment);
}
inline uint64_t PointersPerCore(const Setup& setup) {
  const uint64_t segments =
      setup.sparsecores_per_core * (setup.contiguous ? setup.max_minibatches : 1);
  return segments * PointersPerSegment(setup);
}

}  // namespace tpuinput
