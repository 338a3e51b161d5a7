#include "binding.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "derived.h"

using namespace tpuinput::cells;
using namespace tpuinput::derived;

using GivenFeature = std::pair<Input<int32_t>, std::optional<Input<int64_t>>>;

NB_MODULE(_derived, m) {
  m.def("buckets", [](Input<float> values, const std::vector<float>& boundaries) {
    auto ids = WithoutGil([&] { return Buckets(values.data(), values.size(), boundaries); });
    return ToNumpy(ids);
  });

  m.def("cross", [](const std::vector<GivenFeature>& given, size_t rows, int32_t num_buckets,
                    int32_t max_length) {
    if (given.empty() || num_buckets < 1 || max_length < 1) throw nb::value_error("No cross.");
    std::vector<Feature> features;
    for (const auto& [ids, cuts] : given) {
      if ((cuts ? cuts->size() - 1 : ids.size()) != rows) throw nb::value_error("Wrong rows.");
      if (cuts) CheckOffsets(*cuts, ids.size());
      features.push_back({ids.data(), cuts ? cuts->data() : nullptr});
    }
    auto found = WithoutGil([&] { return Cross(features, rows, num_buckets, max_length); });
    return nb::make_tuple(ToNumpy(found.ids), ToNumpy(found.offsets), ToNumpy(found.too_long));
  });
}
