#include "reading.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <vector>

#include "block.h"
#include "thread_pool.h"

namespace nb = nanobind;

namespace tpuinput::rows {
namespace {

// Every row is a few misses of the cache, so several are fetched at a time.
constexpr npy_intp kAhead = 8;
constexpr npy_intp kRowsPerThread = 4096;
// Bytes. From here on, fresh pages would cost more than the copy.
constexpr size_t kReuseFrom = 1 << 20;

PyArrayObject* AsArray(PyObject* object) { return reinterpret_cast<PyArrayObject*>(object); }

nb::object Checked(PyObject* made) {
  if (made == nullptr) throw nb::python_error();
  return nb::steal(made);
}

struct Column {
  PyObject* const* rows = nullptr;
  npy_intp count = 0;
  int type = NPY_NOTYPE;  // Stays so if the rows cannot be joined.
  size_t item_size = 0;
  bool borrows;
  PyArrayObject* whole = nullptr;  // The first row, if all are cuts of one array and need no copy.
  nb::object offsets, values;

  Column(PyObject* given, bool borrow) : borrows(borrow) {
    if (PyList_CheckExact(given) || PyTuple_CheckExact(given)) {
      rows = PySequence_Fast_ITEMS(given), count = PySequence_Fast_GET_SIZE(given);
    } else if (PyArray_CheckExact(given) && PyArray_ISOBJECT(AsArray(given)) &&
               PyArray_NDIM(AsArray(given)) == 1 && PyArray_ISCARRAY_RO(AsArray(given))) {
      rows = static_cast<PyObject**>(PyArray_DATA(AsArray(given)));
      count = PyArray_DIM(AsArray(given), 0);
    }
    if (count == 0 || rows[0] == nullptr || !PyArray_CheckExact(rows[0])) count = 0;
    if (npy_intp size = count + 1; count > 0)
      offsets = Checked(PyArray_SimpleNew(1, &size, NPY_INT64));
  }

  int64_t* Ends() const { return static_cast<int64_t*>(PyArray_DATA(AsArray(offsets.ptr()))); }

  void Measure() {
    if (count == 0) return;
    int64_t* const ends = Ends();
    PyArrayObject* first = nullptr;
    bool cut = true;
    ends[0] = 0;
    for (npy_intp i = 0; i < count; ++i) {
      const char* later = reinterpret_cast<char*>(rows[std::min(i + 2 * kAhead, count - 1)]);
      if (later != nullptr) __builtin_prefetch(later + 8), __builtin_prefetch(later + 64);
      PyObject* const soon = rows[std::min(i + kAhead, count - 1)];
      if (soon != nullptr && PyArray_CheckExact(soon))
        __builtin_prefetch(PyArray_DIMS(AsArray(soon)));
      PyArrayObject* row = AsArray(rows[i]);
      if (row == nullptr || !PyArray_CheckExact(row) || PyArray_NDIM(row) != 1) return;
      ends[i + 1] = ends[i] + PyArray_DIM(row, 0);
      if (ends[i + 1] == ends[i]) continue;
      if (first == nullptr) first = row, item_size = PyArray_ITEMSIZE(row);
      if (PyArray_TYPE(first) != PyArray_TYPE(row) || !PyArray_ISCARRAY_RO(row)) return;
      cut &= PyArray_BASE(row) == PyArray_BASE(first) &&
             size_t(PyArray_BYTES(row) - PyArray_BYTES(first)) == ends[i] * item_size;
    }
    if (first == nullptr || !PyArray_ISNUMBER(first)) return;
    type = PyArray_TYPE(first);
    if (cut && borrows && PyArray_BASE(first) != nullptr) whole = first;
  }

  void Copy() const {
    if (type == NPY_NOTYPE || whole != nullptr) return;
    const int64_t* const ends = Ends();
    char* const to = PyArray_BYTES(AsArray(values.ptr()));
    for (npy_intp i = 0; i < count; ++i) {
      __builtin_prefetch(PyArray_DATA(AsArray(rows[std::min(i + kAhead, count - 1)])));
      const size_t size = (ends[i + 1] - ends[i]) * item_size;
      if (size != 0) std::memcpy(to + ends[i] * item_size, PyArray_DATA(AsArray(rows[i])), size);
    }
  }
};

// Returns the bytes that are left to copy.
size_t AllocateValues(std::vector<Column>& columns) {
  const auto bytes_of = [](const Column& column) -> size_t {
    return column.type == NPY_NOTYPE || column.whole
               ? 0
               : (column.Ends()[column.count] * column.item_size | 63) + 1;
  };
  size_t bytes = 0;
  for (const Column& column : columns) bytes += bytes_of(column);
  nb::capsule owner;
  char* data = nullptr;
  if (bytes >= kReuseFrom) {
    auto block = std::make_unique<Block>(bytes);
    owner = nb::capsule(block.get(), [](void* held) noexcept { delete static_cast<Block*>(held); });
    data = block.release()->data();
  }
  for (Column& column : columns) {
    if (column.type == NPY_NOTYPE) continue;
    npy_intp size = column.Ends()[column.count];
    char* const memory = column.whole ? PyArray_BYTES(column.whole) : data;
    if (memory == nullptr) {
      column.values = Checked(PyArray_SimpleNew(1, &size, column.type));
      continue;
    }
    column.values = Checked(PyArray_SimpleNewFromData(1, &size, column.type, memory));
    const nb::handle base = column.whole ? PyArray_BASE(column.whole) : owner.ptr();
    if (PyArray_SetBaseObject(AsArray(column.values.ptr()), base.inc_ref().ptr()) < 0)
      throw nb::python_error();
    data += bytes_of(column);
  }
  return bytes;
}

}  // namespace

nb::object ReadDense(const nb::list& leaves, nb::handle type) {
  if (!PyType_Check(type.ptr())) throw nb::type_error("That is no type.");
  for (const nb::handle leaf : leaves) {
    PyArrayObject* array = AsArray(leaf.ptr());
    if (!PyArray_CheckExact(array) || !PyArray_ISINTEGER(array) || PyArray_NDIM(array) == 0 ||
        PyArray_NDIM(array) > 2 || !PyArray_IS_C_CONTIGUOUS(array)) {
      return nb::none();
    }
  }
  static PyObject* const kSlots[] = {
      PyUnicode_InternFromString("_values"), PyUnicode_InternFromString("_weights"),
      PyUnicode_InternFromString("_offsets"), PyUnicode_InternFromString("_width"),
      PyUnicode_InternFromString("_rows")};
  nb::list batches;
  for (const nb::handle leaf : leaves) {
    PyArrayObject* array = AsArray(leaf.ptr());
    const nb::object held[] = {Checked(PyArray_Ravel(array, NPY_CORDER)), nb::none(), nb::none(),
                               nb::int_(PyArray_NDIM(array) == 2 ? PyArray_DIM(array, 1) : 1),
                               nb::int_(PyArray_DIM(array, 0))};
    const nb::object batch =
        Checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
    for (size_t i = 0; i < std::size(held); ++i) nb::setattr(batch, kSlots[i], held[i]);
    batches.append(batch);
  }
  return batches;
}

// The GIL stays held, so that no row can change while the other threads read it.
nb::list Join(const nb::list& given, bool borrow) {
  std::vector<Column> columns;
  npy_intp rows = 0;
  for (const nb::handle column : given) rows += columns.emplace_back(column.ptr(), borrow).count;
  const uint32_t num_threads =
      ThreadsFor(std::min<size_t>(columns.size(), rows / kRowsPerThread), 0);
  const auto for_each = [&](auto work) {
    std::atomic<size_t> next{0};
    RunOnThreads(num_threads, [&](uint32_t) {
      for (size_t i; (i = next++) < columns.size();) (columns[i].*work)();
    });
  };
  for_each(&Column::Measure);
  if (AllocateValues(columns) > 0) for_each(&Column::Copy);
  nb::list joined;
  for (const Column& column : columns) {
    joined.append(column.values ? nb::object(nb::make_tuple(column.values, column.offsets))
                                : nb::none());
  }
  return joined;
}

}  // namespace tpuinput::rows
