// NumPy's arrays, into the kernel and out of it. Its C API takes a tenth of the time of a generic
// cast, and a batch has hundreds of arrays.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "pack.h"

namespace tpuinput::python {

namespace nb = nanobind;

void ImportNumPy();

// Returns false unless each is a batch as `id_batch.py` holds it, with its feature's rows, and in
// arrays that the kernel can read as they are.
bool ReadInputs(const Setup& setup, const nb::list& batches, Request& request);
// Either may be None.
void ReadMaskAndOutput(nb::handle mask, nb::handle output, Request& request);

// The memory goes back for reuse when the last view of the array is gone.
nb::object NewBlock(uint64_t words, bool zeroed);
// Returns the four arrays, and points `loads` at them.
nb::tuple NewLoads(const Setup& setup, Loads& loads);
// Returns a dict by name of each stack's four views of the block, in a named tuple of that type.
nb::dict BuffersIn(const Setup& setup, nb::handle block, const nb::list& names, nb::handle type);

}  // namespace tpuinput::python
