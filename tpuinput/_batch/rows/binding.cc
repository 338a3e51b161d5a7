// Ways to make a batch of rows, each of which takes longer in NumPy than packing the batch.
#define TPUINPUT_HOLDS_NUMPY_API
#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "gather.h"
#include "reading.h"

namespace nb = nanobind;
using namespace tpuinput::rows;

namespace {

char* Bytes(nb::handle array) {
  return PyArray_BYTES(reinterpret_cast<PyArrayObject*>(array.ptr()));
}

// Returns null for anything but a contiguous, aligned vector of one of these types.
PyArrayObject* PlainVector(nb::handle object, int type, int other_type = NPY_NOTYPE) {
  if (!PyArray_Check(object.ptr())) return nullptr;
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  const bool is_plain = PyArray_NDIM(array) == 1 && PyArray_ISCARRAY_RO(array);
  const int found = PyArray_TYPE(array);
  return is_plain && (PyArray_EquivTypenums(found, type) || found == other_type) ? array : nullptr;
}

struct Column {
  std::vector<Part> values, weights;
  int64_t item_size = 4;
  int64_t width = -1;  // Of all parts, or -1.
  int type = NPY_INT32;
  int64_t *offsets = nullptr, *starts = nullptr;
  char *values_out = nullptr, *weights_out = nullptr;
  nb::object held_offsets = nb::none(), held_starts;

  // Takes a batch as `id_batch.py` holds it. Returns false if its arrays are of other kinds.
  bool Add(const nb::tuple& held, bool wide) {
    PyArrayObject* array = PlainVector(held[0], NPY_INT64, NPY_INT32);
    if (!array && !(array = PlainVector(held[0], NPY_FLOAT32))) return false;
    const int64_t part_width = nb::cast<int64_t>(held[3]), size = PyArray_ITEMSIZE(array);
    PyArrayObject* cuts = part_width < 0 ? PlainVector(held[2], NPY_INT64) : nullptr;
    if (part_width < 0 && !cuts) return false;
    const auto* part_offsets = cuts ? static_cast<const int64_t*>(PyArray_DATA(cuts)) : nullptr;
    width = values.empty() || width == part_width ? part_width : -1;
    values.push_back({PyArray_BYTES(array), size, part_offsets, part_width});
    if (PyArray_TYPE(array) == NPY_FLOAT32) {
      type = NPY_FLOAT32;
    } else if (wide || size == 8) {
      type = NPY_INT64, item_size = 8;
    }
    if (nb::object(held[1]).is_none()) return true;
    PyArrayObject* gains = PlainVector(held[1], NPY_FLOAT32);
    if (gains) weights.push_back({PyArray_BYTES(gains), 4, part_offsets, part_width});
    return gains != nullptr;
  }

  void Copy(const std::vector<Part>& parts, Picks picks, int64_t size, char* out) const {
    if (width >= 0) return CopyUniform(parts, picks, size, out);
    CopyRagged(parts, picks, offsets, starts, size, out);
  }
};

// Returns a vector with room for one item more, in memory from `allocate`.
nb::object Allocated(const nb::callable& allocate, npy_intp size, int type) {
  nb::object memory = allocate((size + 1) * (type == NPY_INT64 ? 8 : 4));
  PyObject* array = PyArray_FromBuffer(memory.ptr(), PyArray_DescrFromType(type), size, 0);
  if (array == nullptr) throw nb::python_error();
  return nb::steal(array);
}

// `parts` has the same columns for each part. Returns the picked rows of each column, or None if
// NumPy must do it. The GIL is released twice, however many columns there are.
nb::object Gather(const nb::list& parts, nb::handle chosen, bool wide,
                  const nb::callable& allocate) {
  PyArrayObject* array = PlainVector(chosen, NPY_INT64);
  if (!array || parts.size() == 0) throw nb::value_error("There are no parts, or no picks.");
  std::vector<RowRange> ranges(parts.size());
  const Picks picks{static_cast<const int64_t*>(PyArray_DATA(array)), PyArray_DIM(array, 0),
                    ranges.data()};
  std::vector<Column> columns(nb::cast<nb::tuple>(parts[0]).size());
  std::vector<int64_t> rows(parts.size(), INT64_MAX);
  for (size_t p = 0; p < parts.size(); ++p) {
    const auto part = nb::cast<nb::tuple>(parts[p]);
    if (part.size() != columns.size()) throw nb::value_error("The parts differ in columns.");
    for (size_t c = 0; c < columns.size(); ++c) {
      const auto held = nb::cast<nb::tuple>(part[c]);
      if (!columns[c].Add(held, wide)) return nb::none();
      rows[p] = std::min(rows[p], nb::cast<int64_t>(held[4]));
    }
  }
  for (Column& column : columns) {
    if (!column.weights.empty() && column.weights.size() != parts.size()) return nb::none();
    if (column.width >= 0) continue;
    column.held_offsets = Allocated(allocate, picks.size + 1, NPY_INT64);
    column.held_starts = Allocated(allocate, picks.size, NPY_INT64);
    column.offsets = reinterpret_cast<int64_t*>(Bytes(column.held_offsets));
    column.starts = reinterpret_cast<int64_t*>(Bytes(column.held_starts));
  }
  {
    nb::gil_scoped_release released;
    for (const int64_t* pick = picks.data; pick < picks.data + picks.size; ++pick) {
      if (static_cast<size_t>(PartOf(*pick)) >= rows.size() ||
          RowOf(*pick) >= rows[PartOf(*pick)]) {
        throw nb::index_error("A pick is outside the parts.");
      }
      RowRange& range = ranges[PartOf(*pick)];
      range = {std::min(range.start, RowOf(*pick)), std::max(range.stop, RowOf(*pick) + 1)};
    }
    for (Column& column : columns) {
      if (column.width < 0) Measure(column.values, picks, column.offsets, column.starts);
    }
  }
  nb::list result;
  for (Column& column : columns) {
    const int64_t size = column.offsets ? column.offsets[picks.size] : picks.size * column.width;
    nb::object values = Allocated(allocate, size, column.type), weights = nb::none();
    column.values_out = Bytes(values);
    if (!column.weights.empty()) {
      column.weights_out = Bytes(weights = Allocated(allocate, size, NPY_FLOAT32));
    }
    result.append(nb::make_tuple(values, weights, column.held_offsets, column.width, picks.size));
  }
  {
    nb::gil_scoped_release released;
    for (const Column& column : columns) {
      column.Copy(column.values, picks, column.item_size, column.values_out);
      if (column.weights_out) column.Copy(column.weights, picks, 4, column.weights_out);
    }
  }
  return result;
}

}  // namespace

NB_MODULE(_rows, module) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  module.def("join", Join);
  module.def("read_dense", ReadDense);
  module.def("gather", Gather);
}
