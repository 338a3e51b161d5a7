nanobind_add_module(_decoders NB_STATIC NOMINSIZE
  binding.cc examples.cc records.cc rows.cc slices.cc split.cc)
target_link_libraries(_decoders PRIVATE tables words)
install(TARGETS _decoders LIBRARY DESTINATION tpuinput/_sources)
