// Takes a record batch through Arrow's C data interface, and parses it with the GIL released.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "plain.h"

namespace nb = nanobind;
using namespace tpuinput::plain;
using namespace tpuinput::rows;

namespace {

template <typename Struct>
Struct& Content(nb::handle capsule, const char* name) {
  auto* content = static_cast<Struct*>(PyCapsule_GetPointer(capsule.ptr(), name));
  if (!content) throw nb::python_error();
  if (!content->release) throw nb::value_error("The batch has been taken.");
  return *content;
}

std::optional<Table> ParseBatch(const Rules& rules, nb::handle batch,
                                const std::vector<size_t>& places) {
  const auto capsules = nb::cast<nb::tuple>(batch.attr("__arrow_c_array__")());
  const auto& schema = Content<ArrowSchema>(capsules[0], "arrow_schema");
  const auto& array = Content<ArrowArray>(capsules[1], "arrow_array");
  const Owner owner = std::make_shared<nb::object>(capsules[1]);
  nb::gil_scoped_release released;
  return Parse(rules, schema, array, places, owner);
}

}  // namespace

NB_MODULE(_plain, module) {
  nb::set_leak_warnings(false);
  nb::class_<Rules>(module, "PlainRules")
      .def(nb::init<>())
      .def(
          "add_ids",
          [](Rules& rules, size_t column, uint64_t limit, std::optional<int64_t> padding,
             int64_t max_length) { rules.ids.push_back({column, limit, padding, max_length}); },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("add_numbers",
           [](Rules& rules, size_t column, int64_t width, bool required, float least, float most) {
             rules.numbers.push_back({column, width, required, least, most});
           })
      .def("parse", ParseBatch);
}
