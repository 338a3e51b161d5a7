// Lets the compiler vectorize plain loops for the CPU that runs them.
#pragma once

namespace tpuinput {

#if defined(__x86_64__)
template <typename Work>
__attribute__((target("avx2,bmi2"), flatten)) auto WithAvx2(Work work) {
  return work();
}
#endif

// Returns work(). With AVX2, it runs a copy that is compiled for it, along with all that it calls
// in the same file.
template <typename Work>
auto WithWidestVectors(Work work) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) return WithAvx2(work);
#endif
  return work();
}

}  // namespace tpuinput
