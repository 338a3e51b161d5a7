# Shared by the Python module and the TensorFlow op.
add_library(
  kernel STATIC
  block.cc collect.cc core_blocks.cc culprit.cc groups.cc layout.cc overflow.cc pack.cc
  schedule.cc scratch.cc task.cc thread_pool.cc validate.cc
  vector/avx2.cc vector/avx512.cc vector/portable.cc
)
set_target_properties(kernel PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
# Scratch memory changes type between stages. Fused multiply-adds would make gains differ by CPU.
target_compile_options(kernel PRIVATE -fno-strict-aliasing -ffp-contract=off -fno-math-errno)
target_include_directories(kernel PUBLIC .)
target_link_libraries(kernel PUBLIC Threads::Threads)

nanobind_add_module(_kernel NOMINSIZE python/arrays.cc python/binding.cc)
target_link_libraries(_kernel PRIVATE tables Python::NumPy)
install(TARGETS _kernel LIBRARY DESTINATION tpuinput/_pack)
