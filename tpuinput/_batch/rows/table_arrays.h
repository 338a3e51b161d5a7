// A table from NumPy's arrays, and its columns as such.
#pragma once

#include <optional>

#include "reading.h"
#include "table.h"

namespace tpuinput::rows {

// Takes batches as `id_batch.py` holds them. Gives nothing if an array is of another kind.
std::optional<Table> TableOf(const nanobind::list& batches);

// Returns a column as `id_batch.py` holds it.
nanobind::tuple HeldColumn(const Table& table, size_t place);

// Copies the columns of a matrix of float32 from each cut up to the next into a matrix of their
// own.
nanobind::list SplitColumns(nanobind::handle matrix, const std::vector<int64_t>& cuts);

}  // namespace tpuinput::rows
