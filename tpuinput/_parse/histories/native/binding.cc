#include "binding.h"

#include <algorithm>

#include "memory.h"
#include "runs.h"

using namespace tpuinput::cells;
using namespace tpuinput::histories;

namespace {

nb::object Cut(const std::vector<Input<uint8_t>>& given, uint8_t item_size, Input<int64_t> which,
               Input<int64_t> starts, Input<int64_t> stops, uint32_t width) {
  if (!item_size || starts.size() != which.size() || stops.size() != which.size()) {
    throw nb::value_error("Wrong rows.");
  }
  std::vector<std::string_view> parts;
  for (const auto& part : given) parts.push_back(View(part));
  const Runs runs{which.data(), starts.data(), stops.data(), static_cast<int64_t>(which.size())};
  const int64_t items = CountItems(parts, item_size, runs, width);
  if (items < 0) throw nb::index_error("There are no such events.");

  // A batch's histories take many pages, and the kernel's memory reuses those of the last batch.
  using tpuinput::rows::Allocation;
  const size_t bytes = items * item_size;
  auto* out = new Allocation(tpuinput::rows::Allocate(bytes));
  nb::capsule owner(out, [](void* one) noexcept { delete static_cast<Allocation*>(one); });
  WithoutGil([&] { CopyRuns(parts, item_size, runs, width, out->data); });
  return nb::cast(nb::ndarray<nb::numpy, uint8_t>(out->data, {bytes}, owner));
}

nb::object Search(Input<int64_t> times, Input<int64_t> offsets, Input<int64_t> users,
                  Input<int64_t> row_times) {
  CheckOffsets(offsets, times.size());
  const auto is_user = [&](uint64_t user) { return user < offsets.size() - 1; };
  if (users.size() != row_times.size() ||
      !std::all_of(users.data(), users.data() + users.size(), is_user)) {
    throw nb::index_error("There are no such users.");
  }
  auto places = WithoutGil([&] {
    return FirstNotBefore(times.data(), offsets.data(), users.data(), row_times.data(),
                          users.size());
  });
  return ToNumpy(places);
}

nb::object Hashes(Input<uint8_t> data, Input<int64_t> offsets) {
  const Column keys = ToColumn(data, offsets);
  std::vector<uint32_t> hashes(keys.num_cells);
  WithoutGil([&] {
    for (int64_t i = 0; i < keys.num_cells; ++i) hashes[i] = HashOfKey(keys.at(i));
  });
  return ToNumpy(hashes);
}

}  // namespace

NB_MODULE(_histories, m) {
  m.def("cut", Cut);
  m.def("first_not_before", Search);
  m.def("hashes", Hashes);
}
