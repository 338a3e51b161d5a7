// Reads the forms that JAX programs hold their ids in, for all the features of a batch at once.
#pragma once

#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tpuinput_rows_numpy
#ifndef TPUINPUT_HOLDS_NUMPY_API
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <cstdint>

namespace tpuinput::rows {

// Returns a `type` of `id_batch.py` for each leaf, or None unless all are integer arrays of one or
// two dimensions that need no copy.
nanobind::object ReadDense(const nanobind::list& leaves, nanobind::handle type);

// Joins columns of one small array a row, each a list, a tuple or an array of objects. A column
// gives its values and offsets; or None unless its rows are plain vectors, and those with values
// are of one number type. With `borrow`, rows that `np.split` made give a view and not a copy.
nanobind::list Join(const nanobind::list& columns, bool borrow);

}  // namespace tpuinput::rows
