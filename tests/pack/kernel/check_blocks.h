// Holds the TensorFlow op's part of the kernel to Pack, on a random case.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "block.h"
#include "core_blocks.h"
#include "culprit.h"
#include "layout.h"
#include "random_case.h"

namespace tpuinput::testing {

inline void CheckBlocks(const uint8_t* bytes, size_t size) {
  Case given(bytes, size);
  given.setup.contiguous = true;
  given.request.cuts = 0;
  Setup setup;
  if (!FromNumbers(ToNumbers(given.setup), setup)) std::abort();
  const bool split = size != 0 && bytes[size - 1] % 2;
  LayOutBlocks(setup, split ? kNumBuckets : 1);
  if (setup.cores > 64 || setup.core_stride > 1 << 20) return;

  Request request = given.request;
  request.output_size = setup.core_stride * setup.cores;
  const Block block(4 * request.output_size);
  request.output = reinterpret_cast<int32_t*>(block.data());
  constexpr int32_t kUnwritten = -0x12345678;
  std::fill_n(request.output, request.output_size, kUnwritten);
  const Step step = PackBlocks(setup, request, split);
  const bool packed = step.result.status == Status::kOk && step.overfull_stack < 0;
  if (packed && std::count(request.output, request.output + request.output_size, kUnwritten)) {
    std::abort();
  }
  if (given.damaged) return;
  bool found = false;
  for (const Stack& stack : setup.stacks) {
    for (const Feature& feature : stack.features) {
      const Culprit culprit = FindCulprit(feature, request.inputs[feature.input], request.mask);
      found |= culprit.rule != Culprit::Rule::kNone;
    }
  }
  if (step.result.status == (found ? Status::kOk : Status::kBadValue)) std::abort();
}

}  // namespace tpuinput::testing
