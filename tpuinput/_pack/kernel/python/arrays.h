// NumPy's arrays, into the kernel and out of it. Its C API takes a tenth of the time of a generic
// cast, and a batch has hundreds of arrays.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "pack.h"

namespace tpuinput::python {

namespace nb = nanobind;

void ImportNumPy();

// Takes a table, or a list of batches as `id_batch.py` holds them. Returns false unless each has
// its feature's rows, in arrays that the kernel can read as they are.
bool ReadInputs(const Setup& setup, nb::handle batches, Request& request);
// The same for leaves as a user gives them, if each is an array or an `IdBatch`. `held` keeps the
// latter's arrays alive. Pack checks their rows.
bool ReadLeaves(const nb::list& leaves, nb::handle batch_type, nb::handle held_by, nb::list& held,
                Request& request);
// Either may be None.
void ReadMaskAndOutput(nb::handle mask, nb::handle output, Request& request);

// The memory goes back for reuse when the last view of the array is gone.
nb::object NewBlock(uint64_t words, bool zeroed);
// Returns the four arrays, and points `loads` at them.
nb::tuple NewLoads(const Setup& setup, Loads& loads);
// Returns a row for each stack, with the fields of its Stats.
nb::object NewCounts(const std::vector<Stats>& stats);
// Returns a dict by name of each stack's `type` of `results.py`, given the counts of the step as
// one minibatch and as it was packed.
nb::dict StatsOf(const Setup& setup, nb::handle whole, nb::handle final, const nb::list& names,
                 nb::handle type);
// Returns a dict by name of each stack's four views of the block, in a named tuple of that type.
nb::dict BuffersIn(const Setup& setup, nb::handle block, const nb::list& names, nb::handle type);

}  // namespace tpuinput::python
