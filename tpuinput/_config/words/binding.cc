#include "binding.h"

#include "word_table.h"

using namespace tpuinput::cells;

namespace {

template <auto kMethod>
nb::object Numbers(WordTable& table, Input<uint8_t> data, Input<int64_t> offsets) {
  const Column words = ToColumn(data, offsets);
  std::vector<int32_t> numbers(words.num_cells);
  WithoutGil([&] { (table.*kMethod)(words, numbers.data()); });
  return ToNumpy(numbers);
}

}  // namespace

NB_MODULE(_words, m) {
  nb::class_<WordTable>(m, "WordTable")
      .def(nb::init<>())
      .def("add", Numbers<&WordTable::Add>)
      .def("find", Numbers<&WordTable::Find>);
}
