// A lasting pool of threads, shared by all callers and started afresh after a fork.
#pragma once

#include <cstdint>
#include <functional>

namespace tpuinput {

// Calls work(0) on this thread, and work(1) to work(num_threads - 1) on pool threads that come
// free before it returns. So each call must take tasks from a common list until none are left.
// Returns when every call that began has ended. `work` must not throw.
void RunOnThreads(uint32_t num_threads, const std::function<void(uint32_t)>& work);

// Returns `wanted`, or fewer if that passes `most`. A `most` of 0 stands for the CPUs that this
// process may run on.
uint32_t ThreadsFor(uint64_t wanted, uint32_t most);

// Tries for some tens of microseconds, which is what sleeping and waking would cost.
template <typename Condition>
bool SpinUntil(Condition holds) {
  for (int tries = 0; tries < 1 << 16; ++tries) {
    if (holds()) return true;
  }
  return false;
}

}  // namespace tpuinput
