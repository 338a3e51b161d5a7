#include "arrays.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <cstring>
#include <initializer_list>
#include <memory>

#include "block.h"
#include "validate.h"

namespace tpuinput::python {
namespace {

void Require(bool condition) {
  if (!condition) throw nb::type_error("The kernel was given arrays that do not fit each other.");
}

PyArrayObject* AsArray(nb::handle array) { return reinterpret_cast<PyArrayObject*>(array.ptr()); }

// Returns null for anything but a contiguous, aligned vector of this kind of number, in our byte
// order. With a `size` of 0, its items may have 4 bytes or 8.
PyArrayObject* PlainVector(nb::handle object, char kind, npy_intp size) {
  if (!PyArray_Check(object.ptr())) return nullptr;
  PyArrayObject* array = AsArray(object);
  const npy_intp item_size = PyArray_ITEMSIZE(array);
  const bool fits = PyArray_DESCR(array)->kind == kind &&
                    (size ? item_size == size : item_size == 4 || item_size == 8);
  return fits && PyArray_NDIM(array) == 1 && PyArray_ISCARRAY_RO(array) ? array : nullptr;
}

bool ReadInput(nb::handle batch, Input& input) {
  Require(PyTuple_Check(batch.ptr()) && PyTuple_GET_SIZE(batch.ptr()) == 5);
  const auto part = [&](int place) { return nb::handle(PyTuple_GET_ITEM(batch.ptr(), place)); };
  PyArrayObject* ids = PlainVector(part(0), 'i', 0);
  const bool is_signed = ids != nullptr;
  if (!ids && !(ids = PlainVector(part(0), 'u', 0))) return false;
  input.ids = PyArray_DATA(ids);
  input.type = PyArray_ITEMSIZE(ids) == 8 ? (is_signed ? IdType::kInt64 : IdType::kUint64)
                                          : (is_signed ? IdType::kInt32 : IdType::kUint32);
  input.size = PyArray_DIM(ids, 0);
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

bool ReadInputs(const Setup& setup, const nb::list& batches, Request& request) {
  request.inputs.resize(batches.size());
  for (const Stack& stack : setup.stacks) {
    for (const Feature& feature : stack.features) {
      Require(feature.input < request.inputs.size());
      Input& input = request.inputs[feature.input];
      if (!ReadInput(batches[feature.input], input) || input.rows != feature.rows) return false;
    }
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
    buffers[names[i]] = arrays;
  }
  return buffers;
}

}  // namespace tpuinput::python
