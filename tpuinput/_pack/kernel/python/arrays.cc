#include "arrays.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <cstring>
#include <initializer_list>
#include <memory>

#include "block.h"
#include "table.h"
#include "validate.h"

namespace tpuinput::python {
namespace {

void Require(bool condition) {
  if (!condition) throw nb::type_error("The kernel was given arrays that do not fit each other.");
}

PyArrayObject* AsArray(nb::handle array) { return reinterpret_cast<PyArrayObject*>(array.ptr()); }

// Returns null for anything but a contiguous, aligned vector of this kind of number, in our byte
// order.
PyArrayObject* PlainVector(nb::handle object, char kind, npy_intp size) {
  if (!PyArray_Check(object.ptr())) return nullptr;
  PyArrayObject* array = AsArray(object);
  const bool fits = PyArray_DESCR(array)->kind == kind && PyArray_ITEMSIZE(array) == size;
  return fits && PyArray_NDIM(array) == 1 && PyArray_ISCARRAY_RO(array) ? array : nullptr;
}

bool ReadIds(PyArrayObject* ids, Input& input) {
  const char kind = PyArray_DESCR(ids)->kind;
  const npy_intp size = PyArray_ITEMSIZE(ids);
  input.ids = PyArray_DATA(ids), input.size = PyArray_SIZE(ids);
  input.type = size == 8 ? (kind == 'i' ? IdType::kInt64 : IdType::kUint64)
                         : (kind == 'i' ? IdType::kInt32 : IdType::kUint32);
  return (kind == 'i' || kind == 'u') && (size == 4 || size == 8) && PyArray_ISCARRAY_RO(ids);
}

bool ReadInput(nb::handle batch, Input& input) {
  Require(PyTuple_Check(batch.ptr()) && PyTuple_GET_SIZE(batch.ptr()) == 5);
  const auto part = [&](int place) { return nb::handle(PyTuple_GET_ITEM(batch.ptr(), place)); };
  PyArrayObject* ids = AsArray(part(0));
  if (!PyArray_Check(ids) || PyArray_NDIM(ids) != 1 || !ReadIds(ids, input)) return false;
  input.rows = nb::cast<uint64_t>(part(4));
  if (!part(1).is_none()) {
    PyArrayObject* weights = PlainVector(part(1), 'f', 4);
    if (!weights || PyArray_DIM(weights, 0) != PyArray_DIM(ids, 0)) return false;
    input.weights = static_cast<const float*>(PyArray_DATA(weights));
  }
  if (const int64_t width = nb::cast<int64_t>(part(3)); width >= 0) {
    input.width = width;
    return true;
  }
  PyArrayObject* offsets = PlainVector(part(2), 'i', 8);
  if (!offsets || static_cast<uint64_t>(PyArray_DIM(offsets, 0)) != input.rows + 1) return false;
  input.offsets = static_cast<const int64_t*>(PyArray_DATA(offsets));
  return true;
}

bool ReadColumn(const rows::Table& table, size_t place, Input& input) {
  const rows::TableColumn& column = table.columns[place];
  const IdType type = column.item == rows::Item::kInt32   ? IdType::kInt32
                      : column.item == rows::Item::kInt64 ? IdType::kInt64
                                                          : IdType::kUint64;
  input = {column.values,
           type,
           uint64_t(column.size),
           column.weights,
           column.offsets,
           uint64_t(table.rows),
           column.offsets ? 0 : uint64_t(column.width)};
  return column.item != rows::Item::kFloat32;
}

constexpr uint64_t kNumCounts = sizeof(Stats) / sizeof(uint64_t);

const Stats* CountsIn(nb::handle counts, size_t stacks) {
  Require(PyArray_Check(counts.ptr()) && PyArray_ISCARRAY_RO(AsArray(counts)) &&
          size_t(PyArray_NBYTES(AsArray(counts))) == stacks * sizeof(Stats));
  return static_cast<const Stats*>(PyArray_DATA(AsArray(counts)));
}

// With no `data`, the array has memory of its own.
nb::object NewArray(int type, std::initializer_list<uint64_t> sizes, void* data = nullptr,
                    nb::handle owner = {}) {
  npy_intp shape[3];
  std::copy(sizes.begin(), sizes.end(), shape);
  const nb::object array = nb::steal(PyArray_New(&PyArray_Type, sizes.size(), shape, type, nullptr,
                                                 data, 0, data ? NPY_ARRAY_CARRAY : 0, nullptr));
  if (!array || (owner && PyArray_SetBaseObject(AsArray(array), owner.inc_ref().ptr()) < 0)) {
    throw nb::python_error();
  }
  return array;
}

}  // namespace

void ImportNumPy() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

bool ReadInputs(const Setup& setup, nb::handle batches, Request& request) {
  const auto* table =
      PyList_Check(batches.ptr()) ? nullptr : &nb::cast<const rows::Table&>(batches);
  request.inputs.resize(table ? table->columns.size() : PyList_GET_SIZE(batches.ptr()));
  for (const Stack& stack : setup.stacks) {
    for (const Feature& feature : stack.features) {
      Require(feature.input < request.inputs.size());
      Input& input = request.inputs[feature.input];
      const bool is_plain = table ? ReadColumn(*table, feature.input, input)
                                  : ReadInput(PyList_GET_ITEM(batches.ptr(), feature.input), input);
      if (!is_plain || input.rows != feature.rows) return false;
    }
  }
  return true;
}

bool ReadLeaves(const nb::list& leaves, nb::handle batch_type, nb::handle held_by, nb::list& held,
                Request& request) {
  for (const nb::handle leaf : leaves) {
    Input& input = request.inputs.emplace_back();
    if (leaf.type().is(batch_type)) {
      const nb::object arrays = held_by(leaf);
      held.append(arrays);
      if (!ReadInput(arrays, input)) return false;
      continue;
    }
    PyArrayObject* ids = AsArray(leaf);
    const int rank = PyArray_CheckExact(ids) ? PyArray_NDIM(ids) : 0;
    if (rank < 1 || rank > 2 || !ReadIds(ids, input)) return false;
    input.rows = PyArray_DIM(ids, 0), input.width = rank == 2 ? PyArray_DIM(ids, 1) : 1;
  }
  return true;
}

void ReadMaskAndOutput(nb::handle mask, nb::handle output, Request& request) {
  if (!mask.is_none()) {
    Require(PlainVector(mask, 'b', 1));
    request.mask = static_cast<const uint8_t*>(PyArray_DATA(AsArray(mask)));
    request.mask_size = PyArray_DIM(AsArray(mask), 0);
  }
  if (!output.is_none()) {
    Require(PlainVector(output, 'i', 4) && PyArray_ISWRITEABLE(AsArray(output)));
    request.output = static_cast<int32_t*>(PyArray_DATA(AsArray(output)));
    request.output_size = PyArray_DIM(AsArray(output), 0);
  }
}

nb::object NewBlock(uint64_t words, bool zeroed) {
  Require(words < uint64_t{1} << 60);
  auto block = std::make_unique<Block>(words * sizeof(int32_t), zeroed);
  nb::capsule owner(block.get(), [](void* held) noexcept { delete static_cast<Block*>(held); });
  return NewArray(NPY_INT32, {words}, block.release()->data(), owner);
}

nb::tuple NewLoads(const Setup& setup, Loads& loads) {
  const auto zeros = [&](uint32_t*& data, uint64_t per_core) {
    const nb::object array = NewArray(NPY_INT32, {setup.stacks.size(), setup.cores * per_core});
    data = static_cast<uint32_t*>(PyArray_DATA(AsArray(array)));
    std::fill_n(data, PyArray_SIZE(AsArray(array)), 0);
    return array;
  };
  return nb::make_tuple(zeros(loads.max_ids, setup.num_shards),
                        zeros(loads.max_unique_ids, setup.num_shards),
                        zeros(loads.entries, setup.num_shards),
                        zeros(loads.padded_totals, setup.sparsecores_per_core));
}

nb::object NewCounts(const std::vector<Stats>& stats) {
  const nb::object counts = NewArray(NPY_UINT64, {stats.size(), kNumCounts});
  std::copy(stats.begin(), stats.end(), static_cast<Stats*>(PyArray_DATA(AsArray(counts))));
  return counts;
}

nb::dict StatsOf(const Setup& setup, nb::handle whole, nb::handle final, const nb::list& names,
                 nb::handle type) {
  static const auto kSlots = [] {
    std::vector<PyObject*> slots;
    for (const char* name :
         {"max_ids_per_partition", "max_unique_ids_per_partition", "buffer_size_per_core",
          "dropped_ids", "invalid_ids", "truncated_ids", "overflow_ids"}) {
      slots.push_back(PyUnicode_InternFromString(name));
    }
    return slots;
  }();
  Require(PyType_Check(type.ptr()));
  const Stats *needs = CountsIn(whole, names.size()), *packed = CountsIn(final, names.size());
  nb::dict stats;
  for (const nb::handle name : names) {
    const uint64_t over = packed->over_limits + packed->over_buffer;
    const uint64_t fields[] = {needs->max_ids,
                               needs->max_unique_ids,
                               packed->max_padded_total * setup.sparsecores_per_core,
                               packed->invalid_ids + packed->truncated_ids + over,
                               packed->invalid_ids,
                               packed->truncated_ids,
                               over};
    const auto one = nb::steal(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
    if (!one) throw nb::python_error();
    for (size_t i = 0; i < std::size(fields); ++i) nb::setattr(one, kSlots[i], nb::int_(fields[i]));
    PyObject_GC_UnTrack(one.ptr());
    stats[name] = one;
    ++needs, ++packed;
  }
  return stats;
}

nb::dict BuffersIn(const Setup& setup, nb::handle block, const nb::list& names, nb::handle type) {
  Request request;
  ReadMaskAndOutput(nb::none(), block, request);
  auto* const tuples = reinterpret_cast<PyTypeObject*>(type.ptr());
  Require(PyType_Check(type.ptr()) && PyType_IsSubtype(tuples, &PyTuple_Type) &&
          names.size() == setup.stacks.size());
  const auto view = [&](int kind, uint64_t at, uint64_t per_core) {
    Require(at + setup.cores * per_core <= request.output_size);
    return NewArray(kind, {setup.cores, per_core}, request.output + at, block);
  };
  nb::dict buffers;
  for (size_t i = 0; i < names.size(); ++i) {
    const Stack& stack = setup.stacks[i];
    const nb::tuple arguments = nb::make_tuple(
        nb::make_tuple(view(NPY_INT32, stack.row_pointers_at, PointersPerCore(setup)),
                       view(NPY_INT32, stack.embedding_ids_at, stack.buffer_size),
                       view(NPY_INT32, stack.sample_ids_at, stack.buffer_size),
                       view(NPY_FLOAT32, stack.gains_at, stack.buffer_size)));
    const nb::object arrays = nb::steal(PyTuple_Type.tp_new(tuples, arguments.ptr(), nullptr));
    if (!arrays) throw nb::python_error();
    PyObject_GC_UnTrack(arrays.ptr());  // It is in no cycle, and a batch may have hundreds.
    buffers[names[i]] = arrays;
  }
  return buffers;
}

}  // namespace tpuinput::python
