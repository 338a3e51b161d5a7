# For the modules that make or read tables. They need the kernel for its threads and memory.
add_library(tables INTERFACE)
target_include_directories(tables INTERFACE .)
target_link_libraries(tables INTERFACE kernel)

nanobind_add_module(_rows NOMINSIZE
  binding.cc gather.cc decoded_batch.cc reading.cc reordering.cc table_arrays.cc)
target_link_libraries(_rows PRIVATE Python::NumPy tables)
install(TARGETS _rows LIBRARY DESTINATION tpuinput/_batch)
