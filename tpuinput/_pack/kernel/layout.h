// Where the buffers of all stacks lie in one block, and where a step's minibatches end.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "pack.h"

namespace tpuinput {

// Gives each stack's four arrays a place, each on a cache line of its own. Returns the words that
// Request::output must then have.
uint64_t PlaceBuffers(Setup& setup);

// Like PlaceBuffers, but all that one core takes lies together, from word `first` of its part on.
// Sets Setup::core_stride. Each stack's row pointers are followed by enough of the part to be
// viewed as those of kNumBuckets minibatches.
void PlaceByCore(Setup& setup, uint64_t first);

// A setup as numbers, to carry it in a TensorFlow graph. FromNumbers refuses any but those that
// this release's ToNumbers gives. What the numbers say is left for Pack to check.
std::vector<int64_t> ToNumbers(Setup setup);
bool FromNumbers(const std::vector<int64_t>& numbers, Setup& setup);

// Returns Request::cuts for the fewest minibatches that Result::max_ends allows.
uint64_t FewestCuts(const std::array<uint8_t, kNumBuckets>& max_ends);

}  // namespace tpuinput
