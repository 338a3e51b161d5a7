// Runs the TensorFlow op on a random case, and then on a node or tensors that have been damaged.
#pragma once

#include <cstdlib>
#include <cstring>
#include <random>

#include "block.h"
#include "core_blocks.h"
#include "fake_tensorflow.h"
#include "layout.h"
#include "random_case.h"

namespace tpuinput::testing {

// It has its exact size, so that AddressSanitizer sees a read past its end.
inline tf::Tensor TensorOf(tf::DataType type, std::vector<int64_t> shape, const void* data,
                           size_t bytes) {
  tf::Tensor tensor = {type, std::move(shape), {std::malloc(bytes), std::free}};
  if (bytes != 0) std::memcpy(tensor.data.get(), data, bytes);
  return tensor;
}

// Returns the op's `places`.
inline std::vector<int64_t> AddTensors(const Case& c, std::vector<tf::Tensor>& tensors) {
  std::vector<int64_t> places;
  const auto add = [&](tf::DataType type, const auto& values) {
    places.push_back(values.empty() ? -1 : tensors.size());
    if (values.empty()) return;
    tensors.push_back(
        TensorOf(type, {int64_t(values.size())}, values.data(), values.size() * sizeof(values[0])));
  };
  for (size_t i = 0; i < c.columns.size(); ++i) {
    const Input& input = c.request.inputs[i];
    const Column& column = c.columns[i];
    const tf::DataType types[] = {tf::kInt32, tf::kUint32, tf::kInt64, tf::kUint64};
    std::vector<int64_t> shape = {int64_t(input.size)};
    if (column.offsets.empty()) shape = {int64_t(input.rows), int64_t(input.size / input.rows)};
    places.push_back(tensors.size());
    tensors.push_back(TensorOf(types[int(input.type)], shape, input.ids,
                               4 * column.narrow.size() + 8 * column.wide.size()));
    add(tf::kInt64, column.offsets);
    add(tf::kFloat, column.weights);
  }
  add(tf::kBool, c.mask);
  return places;
}

inline void DamageOp(std::mt19937& random, tf::Construction& node,
                     std::vector<tf::Tensor>& tensors) {
  const int64_t values[] = {-1, 0,       1,         2,          3,         7,        64,
                            65, 1 << 20, INT32_MAX, UINT32_MAX, INT64_MAX, INT64_MIN};
  std::vector<int64_t>& numbers =
      std::next(node.numbers.begin(), random() % node.numbers.size())->second;
  tf::Tensor& tensor = tensors[random() % tensors.size()];
  switch (random() % 6) {
    case 0:
      tensor = tensors[random() % tensors.size()];
      break;
    case 1:
      tensor = random() % 2 ? TensorOf(tensor.type, {}, values, 8)
                            : TensorOf(tensor.type, {0, 3}, values, 0);
      break;
    case 2:
      tensors.pop_back();
      break;
    case 3:
      if (numbers.size() > 1) numbers.resize(random() % (numbers.size() + 4));
      break;
    default:
      numbers[random() % numbers.size()] = values[random() % std::size(values)];
  }
}

// Returns whether the op gave buffers for the case as it was.
inline bool CheckOp(const uint8_t* bytes, size_t size) {
  Case c(bytes, size);
  c.setup.contiguous = true;
  std::seed_seq seed(bytes, bytes + size);
  std::mt19937 random(seed);
  const bool split = random() % 2;
  tf::Context context;
  tf::Construction node;
  node.numbers = {{"setup", ToNumbers(c.setup)},
                  {"places", AddTensors(c, context.inputs)},
                  {"max_minibatches", {split ? kNumBuckets : 1}},
                  {"split", {split}},
                  {"num_threads", {2}}};
  node.sentences = {"outside0", "\0370 \0371 \0372 \0373 \0379 \037", "ids", "\0370 > \0371",
                    "odd"};

  // Damage can ask for gigabytes, which is no fault but takes long.
  const auto is_small = [&](const tf::Construction& own, Setup& setup) {
    const int64_t minibatches = own.numbers.at("max_minibatches")[0];
    if (!FromNumbers(own.numbers.at("setup"), setup) || minibatches < 1 ||
        minibatches > kNumBuckets)
      return true;
    LayOutBlocks(setup, minibatches);
    return setup.core_stride < (1u << 21) / std::max(setup.cores, 1u) ||
           setup.core_stride >> 40 != 0;
  };
  Setup setup, changed;
  if (!is_small(node, setup)) return false;
  tf::RunOp(node, context);
  const bool packed = context.status.code == tf::kOk;
  if (packed == (context.output.data == nullptr) || packed == !context.status.message.empty())
    std::abort();
  if (!c.damaged) {
    Request request = c.request;
    request.cuts = 0;
    request.output_size = setup.core_stride * setup.cores;
    const Block block(4 * request.output_size);
    request.output = reinterpret_cast<int32_t*>(block.data());
    const Step step = PackBlocks(setup, request, split);
    if (packed != (step.result.status == Status::kOk && step.overfull_stack < 0)) std::abort();
    if (packed && std::memcmp(block.data(), context.output.data.get(), 4 * request.output_size))
      std::abort();
  }
  DamageOp(random, node, context.inputs);
  if (is_small(node, changed)) tf::RunOp(node, context);
  return packed;
}

}  // namespace tpuinput::testing
