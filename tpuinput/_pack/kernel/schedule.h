// How a batch is cut into tasks, and the order in which threads take them.
#pragma once

#include <cstdint>
#include <vector>

#include "pack.h"
#include "task.h"

namespace tpuinput {

// Tasks that one thread does in a row. A stack's are numbered by SparseCore, and then by part.
struct Turn {
  uint32_t stack;
  uint32_t first, end;
};

struct Schedule {
  // Of each stack: the tasks that one SparseCore is cut into, and the number of its first task
  // among all. The latter ends with their total.
  std::vector<uint32_t> parts;
  std::vector<size_t> first_task;
  // The largest stacks come first, so that the threads finish together.
  std::vector<Turn> turns;
};

Schedule ScheduleOf(const Setup& setup, const Request& request, const std::vector<StackWork>& work,
                    uint32_t num_threads);

}  // namespace tpuinput
