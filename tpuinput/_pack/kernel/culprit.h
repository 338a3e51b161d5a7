// Finds the id, weight or row behind Status::kBadValue. It runs only after a failure, so it is
// plain.
#pragma once

#include <cstdint>

#include "pack.h"

namespace tpuinput {

struct Culprit {
  enum class Rule { kNone, kOffsets, kWeight, kOutside, kTooLong };
  Rule rule = Rule::kNone;
  uint64_t row = 0;
  float weight = 0;
  __int128 value = 0, largest = 0;  // An id, or a row's length; and the largest of them all.
  uint64_t count = 0;               // Of the ids outside the table.
};

// Returns the first break of the first rule that is broken, in the order that cleaning applies
// them. The input has the feature's rows, and so has the mask if there is one.
Culprit FindCulprit(const Feature& feature, const Input& input, const uint8_t* mask);

}  // namespace tpuinput
