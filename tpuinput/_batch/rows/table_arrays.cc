#include "table_arrays.h"

#include <algorithm>
#include <cstring>

namespace nb = nanobind;

namespace tpuinput::rows {
namespace {

constexpr int kTypes[] = {NPY_INT32, NPY_INT64, NPY_UINT64, NPY_FLOAT32};  // By Item.

// Returns null for anything but a contiguous, aligned vector of this type.
PyArrayObject* PlainVector(nb::handle object, int type) {
  if (!PyArray_Check(object.ptr())) return nullptr;
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  const bool is_plain = PyArray_NDIM(array) == 1 && PyArray_ISCARRAY_RO(array);
  return is_plain && PyArray_EquivTypenums(PyArray_TYPE(array), type) ? array : nullptr;
}

std::optional<TableColumn> ColumnOf(const nb::tuple& held, int64_t rows) {
  TableColumn column;
  PyArrayObject* values = nullptr;
  for (size_t item = 0; !values && item < std::size(kTypes); ++item) {
    values = PlainVector(held[0], kTypes[item]), column.item = static_cast<Item>(item);
  }
  if (!values) return {};
  column.values = PyArray_BYTES(values), column.size = PyArray_DIM(values, 0);
  column.values_owner = column.weights_owner = column.offsets_owner =
      std::make_shared<nb::object>(held);
  if (!nb::object(held[1]).is_none()) {
    PyArrayObject* weights = PlainVector(held[1], NPY_FLOAT32);
    if (!weights || PyArray_DIM(weights, 0) != column.size) return {};
    column.weights = static_cast<const float*>(PyArray_DATA(weights));
  }
  if ((column.width = nb::cast<int64_t>(held[3])) < 0) {
    PyArrayObject* offsets = PlainVector(held[2], NPY_INT64);
    if (!offsets || PyArray_DIM(offsets, 0) != rows + 1) return {};
    column.offsets = static_cast<const int64_t*>(PyArray_DATA(offsets));
  }
  if (nb::cast<int64_t>(held[4]) != rows || column.Start(0) < 0 ||
      column.Start(rows) > column.size) {
    throw nb::value_error("The columns do not have the same rows.");
  }
  return column;
}

nb::object ArrayOver(const void* data, npy_intp size, int type, bool is_writable,
                     const Owner& owner) {
  if (!data) return nb::none();
  const nb::capsule base(new Owner(owner),
                         [](void* held) noexcept { delete static_cast<Owner*>(held); });
  const nb::object array =
      nb::steal(PyArray_New(&PyArray_Type, 1, &size, type, nullptr, const_cast<void*>(data), 0,
                            is_writable ? NPY_ARRAY_CARRAY : NPY_ARRAY_CARRAY_RO, nullptr));
  if (!array ||
      PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), base.inc_ref().ptr())) {
    throw nb::python_error();
  }
  return array;
}

// A call of memcpy would take longer than a short row's moves, of which the last may overlap.
void CopyStrided(const float* from, int64_t stride, int64_t rows, int64_t width, float* to) {
  for (int64_t row = 0; width == 1 && row < rows; ++row) to[row] = from[row * stride];
  for (int64_t row = 0; width > 1 && row < rows; ++row, from += stride, to += width) {
    if (width < 4 || width > 16) {
      std::copy_n(from, width, to);
      continue;
    }
    for (const int64_t first : {0, 4, 8, 12}) {
      const int64_t at = std::min(first, width - 4);
      std::memcpy(to + at, from + at, 4 * sizeof(float));
    }
  }
}

}  // namespace

std::optional<Table> TableOf(const nb::list& batches) {
  Table table;
  for (const nb::handle batch : batches) {
    const auto held = nb::cast<nb::tuple>(batch);
    if (table.columns.empty()) table.rows = nb::cast<int64_t>(held[4]);
    auto column = ColumnOf(held, table.rows);
    if (!column) return {};
    table.columns.push_back(std::move(*column));
  }
  return table;
}

nb::list SplitColumns(nb::handle given, const std::vector<int64_t>& cuts) {
  auto* matrix = reinterpret_cast<PyArrayObject*>(given.ptr());
  if (!PyArray_Check(matrix) || PyArray_NDIM(matrix) != 2 || !PyArray_ISCARRAY_RO(matrix) ||
      PyArray_TYPE(matrix) != NPY_FLOAT32 || cuts.empty() || cuts[0] < 0 ||
      !std::is_sorted(cuts.begin(), cuts.end()) || cuts.back() > PyArray_DIM(matrix, 1)) {
    throw nb::value_error("The cuts do not fit the matrix.");
  }
  const npy_intp rows = PyArray_DIM(matrix, 0), stride = PyArray_DIM(matrix, 1);
  nb::list parts;
  std::vector<float*> outputs;
  for (size_t i = 0; i + 1 < cuts.size(); ++i) {
    npy_intp shape[] = {rows, cuts[i + 1] - cuts[i]};
    const nb::object part = nb::steal(PyArray_SimpleNew(2, shape, NPY_FLOAT32));
    if (!part) throw nb::python_error();
    outputs.push_back(
        static_cast<float*>(PyArray_DATA(reinterpret_cast<PyArrayObject*>(part.ptr()))));
    parts.append(part);
  }
  const auto* const from = static_cast<const float*>(PyArray_DATA(matrix));
  {
    nb::gil_scoped_release released;
    for (size_t i = 0; i < outputs.size(); ++i) {
      CopyStrided(from + cuts[i], stride, rows, cuts[i + 1] - cuts[i], outputs[i]);
    }
  }
  return parts;
}

nb::tuple HeldColumn(const Table& table, size_t place) {
  const TableColumn& one = table.columns.at(place);
  const int type = kTypes[static_cast<int>(one.item)];
  return nb::make_tuple(
      ArrayOver(one.values, one.size, type, one.is_writable, one.values_owner),
      ArrayOver(one.weights, one.size, NPY_FLOAT32, one.is_writable, one.weights_owner),
      ArrayOver(one.offsets, table.rows + 1, NPY_INT64, one.is_writable, one.offsets_owner),
      one.width, table.rows);
}

}  // namespace tpuinput::rows
