#include "binding.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <set>

#include "examples.h"
#include "records.h"
#include "rows.h"
#include "slices.h"
#include "split.h"

using namespace tpuinput::cells;

namespace {

// Returns a buffer from `allocate`, whose pool spares us fresh pages, and its items.
template <typename T>
std::pair<nb::object, T*> Allocated(const nb::callable& allocate, size_t count) {
  nb::object buffer = allocate(count * sizeof(T));
  Py_buffer view;
  if (PyObject_GetBuffer(buffer.ptr(), &view, PyBUF_WRITABLE) < 0) throw nb::python_error();
  T* const items = static_cast<T*>(view.buf);
  PyBuffer_Release(&view);
  return {buffer, items};
}

using FieldForm = std::tuple<std::string, std::string, std::string, size_t, size_t, bool>;

void MakeFields(SlicedFields* sliced, const std::vector<FieldForm>& forms) {
  auto fields = std::make_shared<std::vector<tpuinput::rows::DecodedField>>();
  std::vector<FieldPlace> places;
  for (const auto& [name, format, lists, node, buffer, has_short_offsets] : forms) {
    fields->push_back({name, format, lists});
    places.push_back({node, buffer, has_short_offsets});
    if (!fields->back().item_size() || fields->back().is_text() ||
        !(lists.empty() || lists == "+L" || lists.find("+w:") == 0)) {
      throw nb::value_error("That is no column of numbers.");
    }
  }
  new (sliced) SlicedFields{fields, places};
}

auto ReadFields(const SlicedFields& sliced, const nb::bytes& path, Input<uint32_t> table,
                int64_t covered, int64_t chunk_bytes, std::vector<int64_t> nodes,
                std::vector<int64_t> buffers, int64_t rows, int64_t body, int64_t end,
                int64_t start, int64_t stop) {
  if (chunk_bytes < 8 || chunk_bytes % 8 || covered < 0 ||
      covered > int64_t(table.size()) * chunk_bytes) {
    throw nb::value_error("The checksums do not cover so many bytes.");
  }
  const StoredBatch stored{std::move(nodes), std::move(buffers), rows, body, end};
  const char* const name = path.c_str();
  return WithoutGil([&] {
    return ReadSlice(name, {table.data(), covered, chunk_bytes}, sliced, stored, start, stop);
  });
}

}  // namespace

NB_MODULE(_decoders, m) {
  nb::set_leak_warnings(false);
  nb::class_<SlicedFields>(m, "SlicedFields").def("__init__", MakeFields).def("read", ReadFields);
  nb::enum_<RowFault>(m, "RowFault")
      .value("NONE", RowFault::kNone)
      .value("CELL_COUNT", RowFault::kCellCount)
      .value("CUT_SHORT", RowFault::kCutShort)
      .value("SWALLOWED_ROWS", RowFault::kSwallowedRows)
      .value("OPEN_QUOTE", RowFault::kOpenQuote)
      .value("TOO_LONG", RowFault::kTooLong);
  nb::enum_<RecordFault>(m, "RecordFault")
      .value("NONE", RecordFault::kNone)
      .value("CHECKSUM", RecordFault::kChecksum)
      .value("TOO_LONG", RecordFault::kTooLong);

  nb::class_<Dialect>(m, "Dialect")
      .def(nb::init<std::string, int64_t, bool, bool, bool, bool, bool, size_t, bool>());

  m.def("find_rows", [](Input<uint8_t> text, bool at_end, const Dialect& dialect, int64_t max_rows,
                        bool tidy) {
    if (dialect.delimiter.empty() || dialect.num_cells < 1) throw nb::value_error("No cells.");
    Rows rows = WithoutGil([&] { return FindRows(View(text), at_end, dialect, max_rows, tidy); });
    return nb::make_tuple(ToNumpy(rows.tidy), ToNumpy(rows.lines), ToNumpy(rows.starts),
                          rows.bytes_used, rows.lines_used, rows.fault, rows.cells_found);
  });

  m.def("miscounted_rows", [](Input<uint8_t> text, Input<int64_t> offsets, const Dialect& dialect) {
    if (dialect.delimiter.empty() || dialect.num_cells < 1) throw nb::value_error("No cells.");
    auto rows = WithoutGil([&] { return MiscountedRows(ToColumn(text, offsets), dialect); });
    return ToNumpy(rows);
  });

  m.def("json_keys",
        [](Input<uint8_t> text) { return WithoutGil([&] { return JsonKeys(View(text)); }); });

  m.def(
      "split_plain",
      [](Input<uint8_t> text, uint8_t delimiter, int64_t num_rows, int64_t num_cells,
         const std::vector<int64_t>& places, const nb::callable& allocate) -> nb::object {
        const auto outside = [&](int64_t place) { return place < 0 || place >= num_cells; };
        const std::set<int64_t> distinct(places.begin(), places.end());
        if (num_rows < 0 || num_cells < 1 || distinct.size() < places.size() ||
            std::any_of(places.begin(), places.end(), outside)) {
          throw nb::value_error("The places must be distinct cells.");
        }
        if (static_cast<size_t>(num_rows) > text.size() / num_cells || text.size() > UINT32_MAX)
          return nb::none();
        const size_t cuts = places.size() * (num_rows + 1), cells = num_rows * num_cells;
        auto data = Allocated<uint8_t>(allocate, text.size() + kSplitSlack);
        auto offsets = Allocated<int64_t>(allocate, cuts);
        auto ends = Allocated<uint32_t>(allocate, cells + kSplitSlack);
        const SplitOutput split{reinterpret_cast<char*>(data.second), offsets.second, ends.second};
        const bool done = WithoutGil(
            [&] { return SplitPlain(View(text), delimiter, num_rows, num_cells, places, split); });
        return done ? nb::object(nb::make_tuple(data.first, offsets.first)) : nb::none();
      });

  m.def("find_records", [](Input<uint8_t> data, uint64_t max_bytes) {
    Records records = WithoutGil([&] { return FindRecords(View(data), max_bytes); });
    return nb::make_tuple(ToNumpy(records.offsets), records.fault, records.size);
  });

  m.def("open_records", [](Input<uint8_t> data, Input<int64_t> offsets) {
    Messages messages = WithoutGil([&] { return OpenRecords(ToColumn(data, offsets)); });
    return nb::make_tuple(ToNumpy(messages.data), ToNumpy(messages.offsets));
  });

  m.def("crc32c", [](Input<uint8_t> data, uint32_t before) {
    return WithoutGil([&] { return Crc32c(View(data), before); });
  });

  m.def("chunk_checksums", [](Input<uint8_t> data, size_t chunk_bytes) {
    if (!chunk_bytes) throw nb::value_error("A chunk has no bytes.");
    auto checksums = WithoutGil([&] { return ChunkChecksums(View(data), chunk_bytes); });
    return ToNumpy(checksums);
  });

  m.def("parse_examples", [](Input<uint8_t> data, Input<int64_t> offsets,
                             const std::vector<std::string>& names) {
    Examples examples = WithoutGil([&] { return ParseExamples(ToColumn(data, offsets), names); });
    nb::list columns, others;
    for (auto name : examples.other_names) others.append(ToBytes(name));
    for (ExampleColumn& column : examples.columns) {
      const nb::object bytes = column.kind == ListKind::kBytes ? ToNumpy(column.bytes) : nb::none();
      columns.append(nb::make_tuple(ToNumpy(column.steps), ToNumpy(column.offsets),
                                    ToNumpy(column.integers), ToNumpy(column.floats), bytes));
    }
    return nb::make_tuple(columns, others, examples.bad_record, examples.bad_column);
  });
}
