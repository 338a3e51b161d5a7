#include "binding.h"

#include <nanobind/stl/tuple.h>

#include <mutex>

#include "ranking.h"
#include "word_table.h"
#include "writing.h"

using namespace tpuinput::cells;

namespace {

// Threads may share one.
struct Tally {
  WordTable table;
  std::vector<int64_t> counts;  // Two for each word.
  std::mutex mutex;
};

void CheckSize(size_t found, int64_t wanted) {
  if (static_cast<int64_t>(found) != wanted)
    throw nb::value_error("The counts are not the words'.");
}

}  // namespace

NB_MODULE(_native, m) {
  nb::class_<Tally>(m, "Tally")
      .def(nb::init<>())
      .def("count",
           [](Tally& self, Input<uint8_t> data, Input<int64_t> offsets, Input<int64_t> counts) {
             const Column words = ToColumn(data, offsets);
             CheckSize(counts.size(), 2 * words.num_cells);
             WithoutGil([&] {
               std::vector<int32_t> numbers(words.num_cells);
               const std::unique_lock lock(self.mutex);
               self.table.Add(words, numbers.data());
               self.counts.resize(2 * self.table.size());
               for (int64_t i = 0; i < words.num_cells; ++i) {
                 if (i + 16 < words.num_cells)
                   __builtin_prefetch(&self.counts[2 * int64_t{numbers[i + 16]}]);
                 for (int part : {0, 1})
                   self.counts[2 * int64_t{numbers[i]} + part] += counts.data()[2 * i + part];
               }
             });
           })
      .def("take", [](Tally& self) {
        const std::unique_lock lock(self.mutex);
        WordTable table = std::exchange(self.table, {});
        std::vector<int64_t> counts = std::exchange(self.counts, {});
        return nb::make_tuple(ToNumpy(table.data), ToNumpy(table.offsets), ToNumpy(counts));
      });

  // Returns how often each number comes: in all, and in the rows that are marked.
  m.def("count_numbers",
        [](Input<int32_t> numbers, Input<int64_t> offsets, Input<int64_t> rows, size_t size) {
          CheckOffsets(offsets, numbers.size());
          std::vector<int64_t> counts(2 * size);
          WithoutGil([&] {
            const int32_t* all = numbers.data();
            for (size_t i = 0; i < numbers.size(); ++i)
              ++counts.at(2 * static_cast<size_t>(all[i]));
            for (size_t i = 0; i < rows.size(); ++i) {
              const size_t row = rows.data()[i];
              if (row >= offsets.size() - 1) throw std::out_of_range("There is no such row.");
              for (int64_t at = offsets.data()[row]; at < offsets.data()[row + 1]; ++at) {
                ++counts[2 * static_cast<size_t>(all[at]) + 1];
              }
            }
          });
          return ToNumpy(counts);
        });

  m.def("rank_words",
        [](Input<uint8_t> data, Input<int64_t> offsets, Input<int64_t> counts, int64_t min_count) {
          const Column words = ToColumn(data, offsets);
          CheckSize(counts.size(), words.num_cells);
          auto order = WithoutGil([&] { return RankWords(words, counts.data(), min_count); });
          return ToNumpy(order);
        });

  m.def("balance_ids", [](Input<int64_t> counts, int64_t first_id, std::vector<int64_t> loads) {
    const int64_t size = static_cast<int64_t>(counts.size());
    if (loads.empty() || first_id < 0 || first_id + size > INT32_MAX) {
      throw nb::value_error("The ids do not fit int32, or there is no shard.");
    }
    auto ids = WithoutGil([&] { return BalanceIds(counts.data(), size, first_id, loads); });
    return ToNumpy(ids);
  });

  using Listing = std::tuple<std::string, int, Input<int64_t>, Input<uint8_t>, Input<int64_t>>;
  m.def("write_records", [](const std::vector<Listing>& given, int64_t num_rows) {
    std::vector<ListColumn> columns;
    for (const auto& [name, number, offsets, data, cuts] : given) {
      const auto kind = static_cast<ListKind>(number);
      const size_t values = kind == ListKind::kBytes
                                ? ToColumn(data, cuts).num_cells
                                : data.size() / (kind == ListKind::kFloat ? 4 : 8);
      CheckOffsets(offsets, values);
      if (static_cast<int64_t>(offsets.size()) != num_rows + 1)
        throw nb::value_error("Wrong rows.");
      columns.push_back({name, kind, offsets.data(), View(data), cuts.data()});
    }
    auto file = WithoutGil([&] { return WriteRecords(columns, num_rows); });
    return ToNumpy(file);
  });
}
