#include "random_case.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace tpuinput::testing {
namespace {

// When the bytes run out it goes on with numbers seeded by them, so short inputs make large jobs.
class Chooser {
 public:
  Chooser(const uint8_t* bytes, size_t size) : next_(bytes), end_(bytes + size) {}

  uint64_t Below(uint64_t limit) {
    uint64_t value = 0;
    for (uint64_t range = limit - 1; range != 0; range >>= 8) {
      state_ = state_ * 6364136223846793005 + 1442695040888963407 + (next_ < end_ ? *next_ : 0);
      value = value << 8 | (next_ < end_ ? *next_++ : state_ >> 56);
    }
    return value % limit;
  }
  bool OneIn(uint64_t count) { return Below(count) == count - 1; }
  template <typename T>
  T Among(std::initializer_list<T> options) {
    return options.begin()[Below(options.size())];
  }

 private:
  const uint8_t *next_, *end_;
  uint64_t state_ = 0;
};

Feature ChooseFeature(Chooser& choose, const Setup& setup) {
  Feature feature;
  feature.vocabulary_size =
      1 + choose.Below(uint64_t{1} << (choose.OneIn(5) ? 28 : choose.Below(29)));
  feature.rotation = choose.Below(setup.num_shards);
  feature.combiner = static_cast<Combiner>(choose.Below(3));
  feature.on_invalid = static_cast<OnInvalid>(choose.Below(3));
  if (choose.OneIn(3)) {
    feature.max_length = 1 + choose.Below(40);
    feature.truncate =
        choose.OneIn(10) ? Truncate::kError : static_cast<Truncate>(1 + choose.Below(2));
    feature.sequence = choose.OneIn(2);
  }
  if (choose.OneIn(3)) {
    const auto id = choose.Among<__int128>({0, 2, -1, UINT32_MAX, UINT64_MAX, INT64_MIN});
    feature.padding = id < 0 ? Padding::kNegative : Padding::kNonNegative;
    feature.padding_id = id;
  }
  return feature;
}

void AddId(uint64_t bits, IdType type, Column& column) {
  const __int128 values[] = {static_cast<int32_t>(bits), static_cast<uint32_t>(bits),
                             static_cast<int64_t>(bits), bits};
  column.ids.push_back(values[static_cast<int>(type)]);
}

Input ChooseInput(Chooser& choose, const Feature& feature, Column& column) {
  Input input;
  input.type = static_cast<IdType>(choose.Below(4));
  input.rows = feature.rows;
  const uint64_t longest = choose.Among({1, 2, 3, 9, 70});
  if (choose.OneIn(2)) {
    input.width = choose.OneIn(20) ? 0 : longest;
    input.size = input.rows * input.width;
  } else {
    column.offsets.resize(input.rows + 1);
    input.size = column.offsets[0] = choose.Below(3);
    for (uint64_t row = 1; row <= input.rows; ++row) {
      column.offsets[row] = input.size += choose.Below(longest + 1);
    }
    input.offsets = column.offsets.data();
  }

  const bool odd_ids = choose.OneIn(feature.on_invalid == OnInvalid::kError ? 30 : 3);
  const uint64_t distinct = choose.Among({1, 5, 300, kInt32Max});
  const uint64_t stride = choose.Among({1, 16, 7919, 104729 * 7919});
  const bool skewed = choose.OneIn(3);
  for (uint64_t i = 0; i < input.size; ++i) {
    // Skewed ids crowd a few of the sort's buckets, with rare ones among them.
    const uint64_t among = skewed ? 1 + (distinct >> choose.Below(32)) : distinct;
    uint64_t bits = choose.Below(among) * stride % feature.vocabulary_size;
    if (odd_ids && choose.OneIn(4)) {
      bits = choose.Among<uint64_t>({feature.padding_id, feature.vocabulary_size, ~bits,
                                     bits | uint64_t{1} << 32, bits | uint64_t{1} << 63});
    }
    AddId(bits, input.type, column);
  }
  if (input.type == IdType::kInt32 || input.type == IdType::kUint32) {
    column.narrow = std::vector<uint32_t>(column.ids.begin(), column.ids.end());
    input.ids = column.narrow.data();
  } else {
    column.wide = std::vector<uint64_t>(column.ids.begin(), column.ids.end());
    input.ids = column.wide.data();
  }

  if (choose.OneIn(4) && input.size != 0) {
    // Eighths add up exactly in any order, so a divisor is 0 for both packers or for neither.
    column.weights.resize(input.size);
    for (float& weight : column.weights) weight = choose.Below(32) / 8.0f - 1;
    if (choose.OneIn(20)) column.weights[choose.Below(input.size)] = choose.Among({NAN, INFINITY});
    input.weights = column.weights.data();
  }
  return input;
}

void Damage(Chooser& choose, Case& c) {
  Stack& stack = c.setup.stacks[choose.Below(c.setup.stacks.size())];
  Feature& feature = stack.features[choose.Below(stack.features.size())];
  Input& input = c.request.inputs[feature.input];
  std::vector<int64_t>& offsets = c.columns[feature.input].offsets;
  const uint64_t value =
      choose.Among<uint64_t>({0, 1, 8, 33, 1000, INT32_MAX, UINT32_MAX, INT64_MAX, UINT64_MAX});
  if (!offsets.empty() && choose.OneIn(2)) {
    offsets[choose.Below(offsets.size())] = value;
  } else if (choose.OneIn(3)) {
    *choose.Among({&stack.row_pointers_at, &stack.gains_at, &input.width, &c.request.cuts}) = value;
  } else {
    *choose.Among({&feature.input, &feature.rows, &feature.vocabulary_size, &feature.rotation,
                   &feature.row_offset, &feature.sample_offset, &feature.max_length, &stack.max_ids,
                   &stack.buffer_size, &c.setup.cores, &c.setup.sparsecores_per_core,
                   &c.setup.num_shards}) = value;
  }
  c.damaged = true;
}

}  // namespace

Case::Case(const uint8_t* bytes, size_t size) {
  Chooser choose(bytes, size);
  setup.cores = choose.Among({1, 1, 2});
  setup.sparsecores_per_core = choose.Among({1, 2, 4});
  const uint32_t sparsecores = setup.cores * setup.sparsecores_per_core;
  setup.num_shards = sparsecores * choose.Among({1, 1, 2, 8, 32});
  setup.contiguous = choose.OneIn(2);
  setup.drop = choose.OneIn(3);
  if (setup.contiguous && choose.OneIn(2)) {
    request.cuts =
        choose.Below(uint64_t{1} << 63) & choose.Among<uint64_t>({UINT64_MAX, 0x10001000100});
  }
  request.find_max_ends = request.cuts == 0;
  request.memory_limit = 64 << 20;
  const uint32_t rows = choose.OneIn(12) ? 300 / sparsecores : choose.Among({1, 2, 5, 16});

  columns.reserve(9);
  setup.stacks.resize(1 + choose.Below(3));
  for (Stack& stack : setup.stacks) {
    uint32_t samples = 0, local_rows = 0;
    for (uint64_t left = 1 + choose.Below(3); left > 0; --left) {
      Feature feature = ChooseFeature(choose, setup);
      feature.input = columns.size();
      feature.rows = rows * sparsecores;
      // A gap makes the samples so wide that the sort takes its long way.
      feature.sample_offset = samples += choose.OneIn(8) ? 1 << 20 : 0;
      feature.row_offset = choose.OneIn(3) ? 0 : local_rows;
      samples += rows * (feature.sequence ? feature.max_length : 1);
      local_rows += feature.vocabulary_size / setup.num_shards + 1;
      request.inputs.push_back(ChooseInput(choose, feature, columns.emplace_back()));
      stack.features.push_back(feature);
    }
    stack.max_ids = choose.Among({kInt32Max, 1, 7, 40});
    stack.max_unique_ids = choose.Among({kInt32Max, 1, 3, 20});
    stack.buffer_size = kAlignment * setup.sparsecores_per_core * choose.Among({400, 1, 5, 50});
    const uint64_t pointers =
        sparsecores * std::max(setup.num_shards, 8u) * (setup.contiguous ? 64 : 1);
    const uint64_t entries = setup.cores * stack.buffer_size;
    stack.row_pointers_at = request.output_size;
    stack.embedding_ids_at = stack.row_pointers_at + pointers;
    stack.sample_ids_at = stack.embedding_ids_at + entries;
    stack.gains_at = stack.sample_ids_at + entries;
    request.output_size = stack.gains_at + entries;
  }
  if (choose.OneIn(4)) {
    mask.resize(rows * sparsecores);
    for (uint8_t& real : mask) real = !choose.OneIn(8);
    request.mask = mask.data();
    request.mask_size = mask.size();
  }
  if (choose.OneIn(5)) Damage(choose, *this);
}

}  // namespace tpuinput::testing
