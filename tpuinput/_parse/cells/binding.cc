#include "binding.h"

#include "cells.h"
#include "word_table.h"

using namespace tpuinput::cells;

namespace {

template <typename T>
nb::tuple ToTuple(Parsed<T>& parsed) {
  return nb::make_tuple(ToNumpy(parsed.values), ToNumpy(parsed.offsets), parsed.num_bad,
                        parsed.bad_cell, ToBytes(parsed.bad_item));
}

}  // namespace

NB_MODULE(_cells, m) {
  m.def("parse_ids", [](Input<uint8_t> data, Input<int64_t> offsets, const std::string& separator,
                        bool hex) {
    std::vector<int64_t> negatives;
    auto parsed =
        WithoutGil([&] { return ParseIds(ToColumn(data, offsets), separator, hex, negatives); });
    return nb::make_tuple(ToTuple(parsed), ToNumpy(negatives));
  });

  m.def("parse_numbers", [](Input<uint8_t> data, Input<int64_t> offsets,
                            const std::string& separator, char decimal) {
    auto parsed =
        WithoutGil([&] { return ParseNumbers(ToColumn(data, offsets), separator, decimal); });
    return ToTuple(parsed);
  });

  m.def("split_words", [](Input<uint8_t> data, Input<int64_t> offsets, const std::string& separator,
                          bool lists) {
    WordTable distinct;
    Parsed<int32_t> parsed = WithoutGil([&] {
      const Column column = ToColumn(data, offsets);
      Parsed<int32_t> numbered;
      if (separator.empty() && ArePlainWords(column, lists)) {
        const auto cuts = FilledCells(column, numbered.offsets);
        numbered.values.resize(cuts.size() - 1);
        distinct.Add({column.data, cuts.data(), numbered.offsets.back()}, numbered.values.data());
        return numbered;
      }
      std::vector<char> words;
      auto split = SplitWords(column, separator, lists, words);
      split.values.insert(split.values.begin(), 0);
      numbered = {std::vector<int32_t>(split.offsets.back()), std::move(split.offsets),
                  split.num_bad, split.bad_cell, split.bad_item};
      distinct.Add({{words.data(), words.size()}, split.values.data(), numbered.offsets.back()},
                   numbered.values.data());
      return numbered;
    });
    return nb::make_tuple(ToTuple(parsed), ToNumpy(distinct.data), ToNumpy(distinct.offsets));
  });
}
