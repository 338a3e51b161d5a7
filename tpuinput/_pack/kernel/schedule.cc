#include "schedule.h"

#include <algorithm>
#include <numeric>

namespace tpuinput {
namespace {

// Every part reads all of its SparseCore's ids, and only the sort and the writing are shared out.
// So a task is cut only where threads would stand idle, and more parts than this would gain little.
constexpr uint64_t kMostParts = 16;
// A core's SparseCores are one turn if a thread would still get this many such turns from what is
// left. They then need not wait for each other, and the last turns are short.
constexpr uint64_t kTurnsPerThread = 8;

}  // namespace

Schedule ScheduleOf(const Setup& setup, const Request& request, const std::vector<StackWork>& work,
                    uint32_t num_threads) {
  const uint32_t sparsecores = setup.cores * setup.sparsecores_per_core;
  uint64_t ids = 0;
  for (const StackWork& stack : work) ids += stack.ids;
  const uint64_t share = std::max<uint64_t>(ids / num_threads, 1);
  // A minibatch holds all owners' partitions, so parts would have to take turns in the buffers.
  const uint64_t most = request.cuts != 0 ? 1 : std::min<uint64_t>(kMostParts, setup.num_shards);

  Schedule schedule;
  schedule.first_task.push_back(0);
  for (const StackWork& stack : work) {
    schedule.parts.push_back(std::clamp<uint64_t>(stack.ids / sparsecores / share, 1, most));
    schedule.first_task.push_back(schedule.first_task.back() + schedule.parts.back() * sparsecores);
  }
  std::vector<uint32_t> order(work.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](uint32_t a, uint32_t b) { return work[a].ids > work[b].ids; });
  uint64_t left = ids;
  for (const uint32_t stack : order) {
    const bool small = work[stack].ids / setup.cores * kTurnsPerThread * num_threads <= left;
    const uint32_t step = small ? setup.sparsecores_per_core : 1;
    for (uint32_t first = 0; first < schedule.parts[stack] * sparsecores; first += step) {
      schedule.turns.push_back({stack, first, first + step});
    }
    left -= work[stack].ids;
  }
  return schedule;
}

}  // namespace tpuinput
