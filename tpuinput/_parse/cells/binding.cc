#include "binding.h"

#include <nanobind/stl/tuple.h>

#include "cells.h"

using namespace tpuinput::cells;

namespace {

// Bytes, their offsets, which may be lists, the separator, the missing words, the decimal mark.
using Cells = std::tuple<Input<uint8_t>, Input<int64_t>, nb::bytes, std::string,
                         std::vector<std::string>, char>;

nb::object IfAny(std::vector<int64_t>& places) {
  return places.empty() ? nb::none() : ToNumpy(places);
}

// Returns the fields of `Parsed`, with the length that all cells have, or -1.
template <typename Parse>
nb::tuple Run(const Cells& cells, Parse parse) {
  const auto& [data, offsets, lists, separator, missing, decimal] = cells;
  const Column column = ToColumn(data, offsets);
  const Rules rules{separator, missing, decimal, {lists.c_str(), lists.size()}};
  if (lists.size() != 1 && lists.size() != offsets.size() - 1) throw nb::value_error("Wrong rows.");
  auto parsed = WithoutGil([&] { return parse(column, rules); });
  const auto& cuts = parsed.offsets;
  int64_t width = cuts.size() > 1 && cuts[1] ? cuts[1] : -1;
  for (size_t i = 2; width > 0 && i < cuts.size(); ++i) {
    if (cuts[i] - cuts[i - 1] != width) width = -1;
  }
  const nb::object cut = width < 0 ? ToNumpy(parsed.offsets) : nb::none();
  return nb::make_tuple(ToNumpy(parsed.values), cut, width, IfAny(parsed.missing),
                        IfAny(parsed.nulls), parsed.num_bad, parsed.bad_cell,
                        ToBytes(parsed.bad_item));
}

}  // namespace

NB_MODULE(_cells, m) {
  m.def("parse_ids", [](const Cells& cells, bool hex) {
    std::vector<int64_t> negatives;
    auto parsed = Run(
        cells, [&](auto& column, auto& rules) { return ParseIds(column, rules, hex, negatives); });
    return nb::make_tuple(parsed, IfAny(negatives));
  });

  m.def("parse_numbers", [](const Cells& cells) { return Run(cells, ParseNumbers); });

  m.def("split_words", [](const Cells& cells, int spaces, bool keep_empty) {
    WordTable distinct;
    auto parsed = Run(cells, [&](auto& column, auto& rules) {
      return SplitWords(column, rules, static_cast<Spaces>(spaces), keep_empty, distinct);
    });
    return nb::make_tuple(parsed, ToNumpy(distinct.data), ToNumpy(distinct.offsets));
  });

  m.def("odd_words",
        [](Input<uint8_t> data, Input<int64_t> offsets, const std::vector<std::string>& marked) {
          return WithoutGil([&] { return OddWords(ToColumn(data, offsets), marked); });
        });
}
