// Ways to make a batch of rows, each of which takes longer in NumPy than packing the batch.
#define TPUINPUT_HOLDS_NUMPY_API
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "decoded_batch.h"
#include "reading.h"
#include "reordering.h"
#include "table_arrays.h"

namespace nb = nanobind;
using namespace tpuinput::rows;

namespace {

void CheckRange(int64_t start, int64_t stop, int64_t rows) {
  if (start < 0 || start > stop || stop > rows) throw nb::index_error("There are no such rows.");
}

// Takes a table, a start and a stop for each.
std::vector<Piece> PiecesOf(const nb::tuple& given) {
  std::vector<Piece> pieces;
  for (const nb::handle one : given) {
    const auto fields = nb::cast<nb::tuple>(one);
    const Piece piece = {&nb::cast<const Table&>(fields[0]), nb::cast<int64_t>(fields[1]),
                         nb::cast<int64_t>(fields[2])};
    CheckRange(piece.start, piece.stop, piece.table->rows);
    pieces.push_back(piece);
    if (piece.table->columns.size() != pieces[0].table->columns.size()) {
      throw nb::value_error("The tables differ in columns.");
    }
  }
  if (pieces.empty()) throw nb::value_error("There are no tables.");
  return pieces;
}

Table View(const Table& table, int64_t start, int64_t stop) {
  CheckRange(start, stop, table.rows);
  Table view{{}, stop - start};
  view.columns.reserve(table.columns.size());
  for (const TableColumn& column : table.columns) view.columns.push_back(column.View(start, stop));
  return view;
}

Table Select(const Table& table, const std::vector<size_t>& places) {
  Table selected{{}, table.rows};
  for (const size_t place : places) selected.columns.push_back(table.columns.at(place));
  return selected;
}

std::optional<Table> Joined(const nb::tuple& given, bool wide) {
  const std::vector<Piece> pieces = PiecesOf(given);
  nb::gil_scoped_release released;
  const auto columns = JoinColumns(pieces, wide);
  return columns ? std::optional(Concatenate(pieces, *columns, wide)) : std::nullopt;
}

std::unique_ptr<Reordering> Reordered(const nb::tuple& given,
                                      nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig> order,
                                      bool wide) {
  const std::vector<Piece> pieces = PiecesOf(given);
  nb::gil_scoped_release released;
  auto columns = JoinColumns(pieces, wide);
  if (!columns) return nullptr;
  return std::make_unique<Reordering>(pieces, std::move(*columns), order.data(), order.size(),
                                      wide);
}

void MixInto(const std::vector<std::pair<uint32_t, uint32_t>>& rounds, int bits,
             nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig> order) {
  if (bits < 8 || bits > 32 || order.size() > uint64_t{1} << bits) {
    throw nb::value_error("The rows do not fit the bits.");
  }
  nb::gil_scoped_release released;
  Mix(rounds, bits, order.size(), order.data());
}

Table Take(const Reordering& rows, int64_t start, int64_t stop) {
  CheckRange(start, stop, rows.size());
  std::optional<nb::gil_scoped_release> released;
  if (rows.copies()) released.emplace();  // Getting the GIL back takes longer than making views.
  return rows.Take(start, stop);
}

template <typename Struct>
nb::capsule NewCapsule(const char* name) {
  return {new Struct{}, name, [](void* one) noexcept { Dispose(static_cast<Struct*>(one)); }};
}

nb::tuple Capsules(const SharedBatch& batch, nb::handle /* requested_schema */) {
  const auto schema = NewCapsule<ArrowSchema>("arrow_schema");
  const auto array = NewCapsule<ArrowArray>("arrow_array");
  Export(batch, *static_cast<ArrowSchema*>(schema.data()), *static_cast<ArrowArray*>(array.data()));
  return nb::make_tuple(schema, array);
}

}  // namespace

NB_MODULE(_rows, module) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  nb::set_leak_warnings(false);
  module.def("join", Join);
  module.def("read_dense", ReadDense);
  nb::class_<SharedBatch>(module, "DecodedBatch")
      .def("__arrow_c_array__", Capsules, nb::arg("requested_schema").none() = nb::none());
  nb::class_<Table>(module, "ColumnTable")
      .def_ro("rows", &Table::rows)
      .def_prop_ro("num_columns", [](const Table& table) { return table.columns.size(); })
      .def("column", HeldColumn)
      .def("view", View)
      .def("select", Select);
  nb::class_<Reordering>(module, "Reordering").def("take", Take);
  module.def("mix", MixInto);
  module.def("split_columns", SplitColumns);
  module.def("table_of", TableOf);
  module.def("concatenate", Joined);
  module.def("reorder", Reordered, nb::keep_alive<0, 1>());
}
