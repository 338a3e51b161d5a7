nanobind_add_module(_pages NOMINSIZE
  binding.cc column_reader.cc group_reader.cc page_reader.cc pages.cc runs.cc snappy.cc)
target_link_libraries(_pages PRIVATE tables)
install(TARGETS _pages LIBRARY DESTINATION tpuinput/_sources/parquet)
