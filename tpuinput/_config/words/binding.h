// What the bindings of the words, the decoders and the cell parsers share. Each checks its
// arguments, releases the GIL, and hands the results to NumPy without a copy.

#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <type_traits>
#include <utility>

#include "column.h"

namespace tpuinput::cells {

namespace nb = nanobind;

template <typename T>
using Input = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <typename T, typename Item = std::conditional_t<std::is_same_v<T, char>, uint8_t, T>>
nb::object ToNumpy(std::vector<T>& values) {
  values.reserve(1);  // NumPy would take a null pointer as a request to allocate.
  auto* kept = new std::vector<T>(std::move(values));
  nb::capsule owner(kept, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return nb::cast(nb::ndarray<nb::numpy, Item>(kept->data(), {kept->size()}, owner));
}

inline nb::bytes ToBytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }

inline std::string_view View(const Input<uint8_t>& data) {
  return {reinterpret_cast<const char*>(data.data()), data.size()};
}

inline void CheckOffsets(const Input<int64_t>& offsets, size_t size) {
  const int64_t *first = offsets.data(), *end = first + offsets.size();
  uint64_t signs = 0;  // Of each offset and each step. Without an early exit, this vectorises.
  for (const int64_t* at = first; at + 1 < end; ++at) {
    signs |= at[1] | (static_cast<uint64_t>(at[1]) - at[0]);
  }
  if (first == end || *first < 0 || end[-1] > static_cast<int64_t>(size) || signs >> 63) {
    throw nb::value_error("The offsets do not cut the data.");
  }
}

inline Column ToColumn(const Input<uint8_t>& data, const Input<int64_t>& offsets) {
  CheckOffsets(offsets, data.size());
  return {View(data), offsets.data(), static_cast<int64_t>(offsets.size()) - 1};
}

template <typename Function>
auto WithoutGil(Function function) {
  nb::gil_scoped_release released;
  return function();
}

}  // namespace tpuinput::cells
