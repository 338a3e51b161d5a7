nanobind_add_module(_derived NB_STATIC NOMINSIZE binding.cc derived.cc)
target_link_libraries(_derived PRIVATE words)
install(TARGETS _derived LIBRARY DESTINATION tpuinput/_parse/derived)
