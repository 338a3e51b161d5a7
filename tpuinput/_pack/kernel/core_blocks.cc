#include "core_blocks.h"

#include <algorithm>

#include "layout.h"
#include "validate.h"

namespace tpuinput {
namespace {

constexpr float kTensorFlowGapGain = 2147483648.0f;

int64_t FirstOverfull(const Setup& setup, const Result& result, bool by_bucket) {
  for (size_t i = 0; !setup.drop && i < setup.stacks.size(); ++i) {
    const Stats& s = result.stats[i];
    const Stack& stack = setup.stacks[i];
    if ((by_bucket ? s.bucket_ids : s.max_ids) > stack.max_ids ||
        (by_bucket ? s.bucket_unique_ids : s.max_unique_ids) > stack.max_unique_ids ||
        s.over_buffer) {
      return i;
    }
  }
  return -1;
}

// Writes the counts, and zeros between the arrays, so that no word is left from another step.
void Finish(const Setup& setup, uint32_t num_minibatches, const std::vector<Stats>& unsplit,
            int32_t* block) {
  const uint64_t pointers = PointersPerCore(setup);
  const uint64_t used = pointers / setup.max_minibatches * num_minibatches;
  uint64_t end = 0;
  block[end++] = num_minibatches;
  for (const Stack& stack : setup.stacks) {
    const uint32_t last = block[stack.row_pointers_at + used - 1];
    block[end++] = (last + kAlignment - 1) / kAlignment * kAlignment;
  }
  for (const Stats& stats : unsplit) {
    block[end++] = stats.max_ids;
    block[end++] = stats.max_unique_ids;
  }
  const auto skip = [&](uint64_t at, uint64_t size) {
    std::fill(block + end, block + at, 0);
    end = at + size;
  };
  for (const Stack& stack : setup.stacks) {
    skip(stack.row_pointers_at, pointers);
    for (uint64_t at : {stack.embedding_ids_at, stack.sample_ids_at, stack.gains_at}) {
      skip(at, stack.buffer_size);
    }
  }
  skip(setup.core_stride, 0);
}

}  // namespace

void LayOutBlocks(Setup& setup, uint32_t max_minibatches) {
  setup.max_minibatches = max_minibatches;
  setup.gap_gain = kTensorFlowGapGain;
  PlaceByCore(setup, 1 + 3 * setup.stacks.size());
}

Step PackBlocks(const Setup& setup, Request request, bool split) {
  Step step;
  if (!setup.contiguous || setup.core_stride == 0 || request.output == nullptr ||
      request.output_size / setup.core_stride < setup.cores) {
    step.result.status = Status::kBadSetup;
    return step;
  }
  const auto run = [&](bool first_of_two) {
    step.result = Pack(setup, request);
    if (step.result.status != Status::kOk) return false;
    step.overfull_stack = FirstOverfull(setup, step.result, first_of_two);
    return step.overfull_stack < 0;
  };
  request.find_max_ends = split;
  if (!run(split)) return step;
  const std::vector<Stats> unsplit = step.result.stats;
  if (split && (request.cuts = FewestCuts(step.result.max_ends)) != 0) {
    // The first run may have written past where this one ends.
    request.fill_tails = true;
    request.find_max_ends = false;
    step.num_minibatches = NumMinibatches(request.cuts);
    if (!run(false)) return step;
  }
  for (uint64_t core = 0; core < setup.cores; ++core) {
    Finish(setup, step.num_minibatches, unsplit, request.output + core * setup.core_stride);
  }
  return step;
}

}  // namespace tpuinput
