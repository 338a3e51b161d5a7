// One step as one block for each core, which is the form that TensorFlow carries.
//
// A block is int32 words: the step's minibatches; the entries used of each stack; for each stack,
// the most ids and unique ids in a partition of the host; then each stack's four arrays, where
// PlaceByCore puts them.
#pragma once

#include <cstdint>

#include "pack.h"

namespace tpuinput {

// Gives a contiguous setup the layout of blocks, with row pointers for `max_minibatches`.
void LayOutBlocks(Setup& setup, uint32_t max_minibatches);

struct Step {
  Result result;
  uint32_t num_minibatches = 1;
  int64_t overfull_stack = -1;  // The first that passes a limit, unless the setup drops.
};

// Packs into Request::output, which has Setup::core_stride words for each core. With `split`, a
// step that passes a limit is packed again in minibatches.
Step PackBlocks(const Setup& setup, Request request, bool split);

}  // namespace tpuinput
