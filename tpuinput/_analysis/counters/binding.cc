// Checks the arrays, releases the GIL, and counts their ids.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>

#include "summary.h"
#include "window.h"

namespace nb = nanobind;

namespace tpuinput {
namespace {

// For fewer ids, handing the GIL to another thread and back costs a large share of the work.
constexpr uint64_t kIdsToReleaseGil = 1 << 16;

template <typename T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = Vector<const int32_t>;
using Given =
    std::tuple<Ids, std::optional<Vector<const int64_t>>, int64_t, uint32_t, uint32_t, bool>;

void Require(bool condition) {
  if (!condition) throw nb::value_error("The counters were given arrays that do not fit.");
}

bool IsOwnerCount(uint64_t count) {
  return count > 0 && count <= 1 << 20 && (count & (count - 1)) == 0;
}

template <typename Work>
auto Run(uint64_t num_ids, Work work) {
  if (num_ids < kIdsToReleaseGil) return work();
  nb::gil_scoped_release released;
  return work();
}

void Add(Window& window, const std::vector<Given>& given, int64_t start, int64_t stop) {
  Require(0 <= start && start <= stop);
  std::vector<Column> columns;
  uint64_t num_ids = 0;
  for (const auto& [ids, offsets, width, rotation, first_row, sequence] : given) {
    const int64_t *cuts = offsets ? offsets->data() : nullptr, size = ids.size();
    if (offsets) {
      Require(static_cast<uint64_t>(stop) < offsets->size());
      Require(std::is_sorted(cuts + start, cuts + stop + 1) && cuts[start] >= 0 &&
              cuts[stop] <= size);
    } else {
      Require(width == 0 || (width > 0 && stop <= size / width));
    }
    columns.push_back({ids.data(), cuts, width, rotation, first_row, sequence});
    num_ids += columns.back().Start(stop) - columns.back().Start(start);
  }
  Require(window.Takes(columns));
  Run(num_ids, [&] { window.Add(columns, start, stop); });
}

// Returns the counts so far, from line `first`, and starts them again from 0.
nb::ndarray<nb::numpy, int64_t> Take(std::vector<int64_t>& counts, size_t width, size_t first) {
  auto* kept = new std::vector<int64_t>(counts);
  nb::capsule owner(kept, [](void* p) noexcept { delete static_cast<std::vector<int64_t>*>(p); });
  std::fill(counts.begin(), counts.end(), 0);
  return {kept->data() + first * width, {kept->size() / width - first, width}, owner};
}

}  // namespace

NB_MODULE(_counters, module) {
  nb::set_leak_warnings(false);
  nb::class_<Window>(module, "Window")
      .def("__init__",
           [](Window* window, uint32_t owners, uint32_t rows) {
             Require(rows > 0 && IsOwnerCount(owners));
             new (window) Window(owners, rows);
           })
      .def("add", Add)
      .def("take_histogram",
           [](Window& w) { return Take(w.counts.histogram, w.counts.num_owners + 1, 1); })
      .def("take_unique_sums",
           [](Window& w) { return Take(w.counts.unique_sums, w.counts.num_owners, 0); })
      .def("peaks", [](const Window& window) {
        const WindowCounts& w = window.counts;
        return std::tuple(w.most_ids, w.most_unique_ids, w.most_entries, w.most_in_a_row,
                          w.longest_row);
      });
  module.def("largest_in", LargestIn);
  module.def("summarize", [](Ids ids) {
    IdSummary summary = Run(ids.size(), [&] { return Summarize(ids.data(), ids.size()); });
    return std::tuple(summary.least, summary.most, std::move(summary.common));
  });
  module.def(
      "add_owner_loads",
      [](Ids ids, Vector<int64_t> loads) {
        Require(IsOwnerCount(loads.size()));
        Run(ids.size(), [&] { AddOwnerLoads(ids.data(), ids.size(), loads.data(), loads.size()); });
      },
      nb::arg(), nb::arg().noconvert());
}

}  // namespace tpuinput
