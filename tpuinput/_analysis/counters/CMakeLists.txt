nanobind_add_module(_counters NOMINSIZE binding.cc counts.cc id_ring.cc row_ring.cc summary.cc window.cc)
install(TARGETS _counters LIBRARY DESTINATION tpuinput/_analysis)
