#include "binding.h"

#include <nanobind/stl/pair.h>

#include "derived.h"

using namespace tpuinput::cells;
using namespace tpuinput::derived;

NB_MODULE(_derived, m) {
  m.def("buckets", [](Input<float> values, const std::vector<float>& boundaries) {
    auto ids = WithoutGil([&] { return Buckets(values.data(), values.size(), boundaries); });
    return ToNumpy(ids);
  });

  m.def("cross", [](const std::vector<std::pair<Input<int32_t>, Input<int64_t>>>& given,
                    Input<int64_t> offsets, int32_t num_buckets) {
    if (given.empty() || num_buckets < 1) throw nb::value_error("There is nothing to cross.");
    CheckOffsets(offsets, INT64_MAX);
    std::vector<Feature> features;
    for (const auto& [ids, cuts] : given) {
      if (cuts.size() != offsets.size()) throw nb::value_error("Wrong rows.");
      CheckOffsets(cuts, ids.size());
      features.push_back({ids.data(), cuts.data()});
    }
    auto ids = WithoutGil(
        [&] { return Cross(features, offsets.data(), offsets.size() - 1, num_buckets); });
    return ToNumpy(ids);
  });
}
