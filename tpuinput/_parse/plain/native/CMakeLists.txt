nanobind_add_module(_plain NOMINSIZE binding.cc plain.cc)
target_link_libraries(_plain PRIVATE tables)
install(TARGETS _plain LIBRARY DESTINATION tpuinput/_parse/plain)
