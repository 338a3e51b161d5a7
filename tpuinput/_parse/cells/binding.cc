#include "binding.h"

#include <nanobind/stl/tuple.h>

#include "cells.h"

using namespace tpuinput::cells;

namespace {

// Bytes, their offsets, which may be lists, and the other fields of `Rules`.
using Cells = std::tuple<Input<uint8_t>, Input<int64_t>, nb::bytes, std::string,
                         std::vector<std::string>, char, bool>;

nb::object IfAny(std::vector<int64_t>& places) {
  return places.empty() ? nb::none() : ToNumpy(places);
}

template <typename Parse>
auto Run(const Cells& cells, Parse parse) {
  const auto& [data, offsets, lists, separator, missing, decimal, parts_quoted] = cells;
  const Column column = ToColumn(data, offsets);
  const Rules rules{separator, missing, decimal, {lists.c_str(), lists.size()}, parts_quoted};
  if (lists.size() != 1 && lists.size() != offsets.size() - 1) throw nb::value_error("Wrong rows.");
  return WithoutGil([&] { return parse(column, rules); });
}

// Returns the fields of `Parsed`, with the length that all cells have, or -1.
template <typename As, typename T>
nb::tuple Fields(Parsed<T> parsed) {
  const auto& cuts = parsed.offsets;
  int64_t width = cuts.size() > 1 && cuts[1] ? cuts[1] : -1;
  for (size_t i = 2; width > 0 && i < cuts.size(); ++i) {
    if (cuts[i] - cuts[i - 1] != width) width = -1;
  }
  const nb::object cut = width < 0 ? ToNumpy(parsed.offsets) : nb::none();
  return nb::make_tuple(ToNumpy<T, As>(parsed.values), cut, width, IfAny(parsed.missing),
                        IfAny(parsed.nulls), parsed.num_bad, IfAny(parsed.bad_cells),
                        ToBytes(parsed.bad_item));
}

}  // namespace

NB_MODULE(_cells, m) {
  // Gives int64 if that holds every id. If not, it gives uint64, and the places of negative ones.
  m.def("parse_ids", [](const Cells& cells, bool hex) {
    std::vector<int64_t> minus;
    auto ids = Run(cells, [&](auto& all, auto& rules) { return ParseIds(all, rules, hex, minus); });
    size_t high = 0;
    for (uint64_t id : ids.values) high += id >> 63;
    return high == minus.size() ? nb::make_tuple(Fields<int64_t>(std::move(ids)), nb::none())
                                : nb::make_tuple(Fields<uint64_t>(std::move(ids)), IfAny(minus));
  });

  m.def("parse_numbers",
        [](const Cells& cells) { return Fields<float>(Run(cells, ParseNumbers)); });

  m.def("parse_times", [](const Cells& cells, uint32_t per_second, bool in_nanoseconds) {
    return Fields<int64_t>(Run(cells, [&](auto& all, auto& rules) {
      return ParseTimes(all, rules, per_second, in_nanoseconds);
    }));
  });

  m.def("plain_integers", [](Input<uint8_t> data, Input<int64_t> offsets) {
    std::vector<int64_t> numbers;
    const bool all =
        WithoutGil([&] { return ParsePlainIntegers(ToColumn(data, offsets), numbers); });
    return all ? ToNumpy(numbers) : nb::none();
  });

  m.def("split_words", [](const Cells& cells, int spaces, bool keep_empty) {
    WordTable distinct;
    auto parsed = Run(cells, [&](auto& column, auto& rules) {
      return SplitWords(column, rules, static_cast<Spaces>(spaces), keep_empty, distinct);
    });
    return nb::make_tuple(Fields<int32_t>(std::move(parsed)), ToNumpy(distinct.data),
                          ToNumpy(distinct.offsets));
  });

  m.def("odd_words",
        [](Input<uint8_t> data, Input<int64_t> offsets, const std::vector<std::string>& marked) {
          return WithoutGil([&] { return OddWords(ToColumn(data, offsets), marked); });
        });
}
