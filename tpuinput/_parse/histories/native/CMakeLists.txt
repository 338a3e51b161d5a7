nanobind_add_module(_histories NB_STATIC NOMINSIZE binding.cc runs.cc)
target_link_libraries(_histories PRIVATE words tables)
install(TARGETS _histories LIBRARY DESTINATION tpuinput/_parse/histories)
