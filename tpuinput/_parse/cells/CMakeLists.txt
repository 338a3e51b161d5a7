nanobind_add_module(_cells NB_STATIC NOMINSIZE binding.cc cells.cc lists.cc times.cc)
target_link_libraries(_cells PRIVATE words)
install(TARGETS _cells LIBRARY DESTINATION tpuinput/_parse)
