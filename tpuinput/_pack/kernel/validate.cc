#include "validate.h"

#include <algorithm>

namespace tpuinput {
namespace {

constexpr uint32_t kMaxShards = 1 << 20;
// This many ids, and the slack past them, can be counted in 32 bits.
constexpr uint64_t kMaxIdsPerTask = kInt32Max;

bool FitsOutput(const Setup& setup, const Request& request, const Stack& stack) {
  const auto fits = [&](uint64_t at, uint64_t per_core) {
    const uint64_t stride = setup.core_stride ? setup.core_stride : per_core;
    return at % kAlignment == 0 && at <= request.output_size && per_core <= stride &&
           stride * (setup.cores - 1) + per_core <= request.output_size - at;
  };
  return stack.buffer_size <= kInt32Max &&
         stack.buffer_size % (kAlignment * setup.sparsecores_per_core) == 0 &&
         fits(stack.row_pointers_at, PointersPerCore(setup)) &&
         fits(stack.embedding_ids_at, stack.buffer_size) &&
         fits(stack.sample_ids_at, stack.buffer_size) && fits(stack.gains_at, stack.buffer_size);
}

bool Matches(const Feature& feature, const Request& request, uint32_t sparsecores) {
  if (feature.input >= request.inputs.size()) return false;
  const Input& input = request.inputs[feature.input];
  return feature.rows != 0 && feature.rows % sparsecores == 0 && input.rows == feature.rows &&
         (request.mask == nullptr || request.mask_size == feature.rows) &&
         (input.offsets != nullptr || input.width <= input.size / input.rows) &&
         feature.vocabulary_size != 0 && feature.vocabulary_size <= kInt32Max &&
         (!feature.sequence || feature.max_length != 0);
}

}  // namespace

bool IsSound(const Setup& setup, const Request& request) {
  const uint64_t sparsecores = uint64_t{setup.cores} * setup.sparsecores_per_core;
  return request.ids_per_thread != 0 && sparsecores != 0 && sparsecores <= setup.num_shards &&
         setup.num_shards <= kMaxShards && (setup.num_shards & (setup.num_shards - 1)) == 0 &&
         sparsecores * setup.stacks.size() <= kInt32Max &&
         (request.cuts == 0 || setup.contiguous) && request.cuts >> (kNumBuckets - 1) == 0 &&
         setup.max_minibatches <= kNumBuckets &&
         NumMinibatches(request.cuts) <= setup.max_minibatches &&
         setup.core_stride % kAlignment == 0 && setup.core_stride < uint64_t{1} << 40 &&
         reinterpret_cast<uintptr_t>(request.output) % 32 == 0;
}

Status Prepare(const Setup& setup, const Request& request, const Stack& stack, StackWork& work,
               ScratchSize& scratch) {
  const uint32_t sparsecores = setup.cores * setup.sparsecores_per_core;
  if (stack.features.empty() || stack.max_ids == 0 || stack.max_unique_ids == 0 ||
      (request.output != nullptr && !FitsOutput(setup, request, stack))) {
    return Status::kBadSetup;
  }
  uint64_t samples = 0;
  for (const Feature& feature : stack.features) {
    if (!Matches(feature, request, sparsecores) || feature.sample_offset < samples) {
      return Status::kBadSetup;
    }
    const uint64_t rows = feature.rows / sparsecores;
    samples = feature.sample_offset + rows * (feature.sequence ? feature.max_length : 1);
  }
  const Group whole = WholeStack(stack, setup.num_shards);
  if (samples > kInt32Max || whole.format.shard_bits + whole.format.local_bits > 31)
    return Status::kBadSetup;
  work.stack = &stack;
  work.format = whole.format;
  work.gains = GainRuleOf(stack, request);

  uint64_t most_ids = 0;
  work.slices.reserve(sparsecores * stack.features.size());
  for (uint64_t sparsecore = 0; sparsecore < sparsecores; ++sparsecore) {
    uint64_t ids = 0;
    for (const Feature& feature : stack.features) {
      const Input& input = request.inputs[feature.input];
      const uint64_t rows = feature.rows / sparsecores, first = sparsecore * rows;
      const auto offset = [&](uint64_t row) -> uint64_t {
        return input.offsets != nullptr ? input.offsets[row] : row * input.width;
      };
      const Slice slice = {first, rows, offset(first), offset(first + rows)};
      if (slice.begin > slice.end || slice.end > input.size) return Status::kBadOffsets;
      ids += slice.end - slice.begin;
      if (ids > kMaxIdsPerTask) return Status::kTooLarge;
      work.slices.push_back(slice);
    }
    most_ids = std::max(most_ids, ids);
    work.ids += ids;
  }
  work.groups = ChooseGroups(stack, whole, work.ids / sparsecores);
  scratch.groups = std::max(scratch.groups, work.groups.size());
  scratch.features = std::max(scratch.features, stack.features.size());
  const uint64_t partitions =
      setup.num_shards * std::max<uint64_t>(NumMinibatches(request.cuts), work.groups.size());
  scratch.ids = std::max<size_t>(scratch.ids, most_ids);
  scratch.runs = std::max<size_t>(scratch.runs, std::min(most_ids, partitions));
  if (work.gains.weighted) scratch.weighted_ids = std::max<size_t>(scratch.weighted_ids, most_ids);
  if (work.gains.per_sample) scratch.scales = std::max<size_t>(scratch.scales, samples);
  return scratch.Bytes() <= request.memory_limit ? Status::kOk : Status::kTooLarge;
}

}  // namespace tpuinput
