#include "layout.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "validate.h"

namespace tpuinput {
namespace {

constexpr int64_t kNumbersVersion = 1;

uint64_t ToCacheLine(uint64_t words) { return (words + 15) / 16 * 16; }

uint64_t Place(Setup& setup, uint64_t first, uint32_t cores) {
  uint64_t words = ToCacheLine(first);
  const auto reserve = [&](uint64_t per_core) {
    return std::exchange(words, words + ToCacheLine(per_core * cores));
  };
  for (Stack& stack : setup.stacks) {
    stack.row_pointers_at = reserve(PointersPerCore(setup));
    stack.embedding_ids_at = reserve(stack.buffer_size);
    stack.sample_ids_at = reserve(stack.buffer_size);
    stack.gains_at = reserve(stack.buffer_size);
  }
  return words;
}

// Calls `number` on each field but the places, and `list` on each vector before its items.
template <typename Number, typename List>
void Walk(Setup& setup, Number number, List list) {
  const auto each = [&](auto&... fields) { (number(fields), ...); };
  each(setup.cores, setup.sparsecores_per_core, setup.num_shards, setup.contiguous, setup.drop);
  list(setup.stacks);
  for (Stack& stack : setup.stacks) {
    each(stack.max_ids, stack.max_unique_ids, stack.buffer_size);
    list(stack.features);
    for (Feature& f : stack.features) {
      each(f.input, f.rows, f.vocabulary_size, f.rotation, f.row_offset, f.sample_offset,
           f.max_length, f.sequence, f.combiner, f.truncate, f.on_invalid, f.padding, f.padding_id);
    }
  }
}

}  // namespace

uint64_t PlaceBuffers(Setup& setup) { return Place(setup, 0, setup.cores); }

void PlaceByCore(Setup& setup, uint64_t first) {
  const uint64_t words = Place(setup, first, 1);
  const uint64_t view =
      uint64_t{kNumBuckets} * setup.sparsecores_per_core * PointersPerSegment(setup);
  setup.core_stride =
      std::max(words, setup.stacks.empty() ? 0 : setup.stacks.back().row_pointers_at + view);
}

std::vector<int64_t> ToNumbers(Setup setup) {
  std::vector<int64_t> numbers{kNumbersVersion};
  const auto put = [&](auto value) { numbers.push_back(static_cast<int64_t>(value)); };
  Walk(setup, put, [&](const auto& items) { put(items.size()); });
  return numbers;
}

bool FromNumbers(const std::vector<int64_t>& numbers, Setup& setup) {
  size_t at = 1;
  const auto next = [&] { return at < numbers.size() ? numbers[at++] : 0; };
  Walk(
      setup, [&](auto& field) { field = static_cast<std::decay_t<decltype(field)>>(next()); },
      [&](auto& items) {
        const uint64_t size = next();
        items.resize(std::min<uint64_t>(size, numbers.size() - std::min(at, numbers.size())));
      });
  return ToNumbers(setup) == numbers;
}

// Taking the longest run each time gives the fewest. A bucket that is too full even alone, which
// only dropping allows, is a minibatch of its own.
uint64_t FewestCuts(const std::array<uint8_t, kNumBuckets>& max_ends) {
  uint64_t cuts = 0;
  for (uint32_t start = 0;
       (start = std::max<uint32_t>(max_ends[start], start + 1)) < kNumBuckets;) {
    cuts |= uint64_t{1} << (start - 1);
  }
  return cuts;
}

}  // namespace tpuinput
