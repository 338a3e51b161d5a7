// A libFuzzer target. It holds the parsers to plain definitions, and the sanitizers watch the rest.

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <map>
#include <string>

#include "cells.h"
#include "derived.h"
#include "examples.h"
#include "lists.h"
#include "pages.h"
#include "ranking.h"
#include "records.h"
#include "rows.h"
#include "split.h"
#include "times.h"
#include "word_table.h"

using namespace tpuinput::cells;

namespace {

void Require(bool holds) {
  if (!holds) std::abort();
}

void RequireOffsets(const std::vector<int64_t>& offsets, size_t num_values) {
  Require(offsets.front() == 0 && offsets.back() == static_cast<int64_t>(num_values));
  Require(std::is_sorted(offsets.begin(), offsets.end()));
}

Column Of(const WordTable& table) {
  return {{table.data.data(), table.data.size()}, table.offsets.data(), table.size()};
}

// A cell of nothing but digits must give what the C library gives, and any cell must give the
// same in a column, where shortcuts are taken, as alone and with spaces before it.
void FuzzCells(const Column& column, std::string_view separator, bool flag) {
  std::vector<int64_t> negatives;
  const Rules rules{separator, {"NA"}, flag ? ',' : '.', "\1"};
  WordTable table;
  const auto ids = ParseIds(column, rules, flag, negatives);
  const auto numbers = ParseNumbers(column, rules);
  const auto words = SplitWords(column, rules, Spaces::kStripWords, flag, table);
  RequireOffsets(ids.offsets, ids.values.size());
  RequireOffsets(numbers.offsets, numbers.values.size());
  RequireOffsets(words.offsets, words.values.size());
  for (int32_t number : words.values) Require(0 <= number && number < table.size());
  for (int64_t i = 0; i < table.size(); ++i) Require(Trim(Of(table).at(i)) == Of(table).at(i));
  OddWords(column, rules.missing);
  for (int64_t place : negatives) Require(static_cast<int64_t>(ids.values.at(place)) < 0);

  int64_t num_bad = 0;
  for (int64_t i = 0; i < column.num_cells; ++i) {
    const std::string cell(column.at(i));
    const std::vector<uint64_t> own(ids.values.begin() + ids.offsets[i],
                                    ids.values.begin() + ids.offsets[i + 1]);
    const std::string spaced = std::string(9, ' ') + cell;
    const int64_t cuts[] = {0, static_cast<int64_t>(spaced.size())};
    const auto alone = ParseIds({spaced, cuts, 1}, rules, flag, negatives);
    Require(own == alone.values);
    Require(std::count(ids.bad_cells.begin(), ids.bad_cells.end(), i) == alone.num_bad);
    num_bad += alone.num_bad;
    const char* digits = flag ? "0123456789abcdefABCDEF" : "0123456789";
    if (!cell.empty() && cell.size() <= 15 && cell.find_first_not_of(digits) == cell.npos) {
      Require(own.size() == 1 && own[0] == std::strtoull(cell.c_str(), nullptr, flag ? 16 : 10));
      const float number = std::strtod(cell.c_str(), nullptr);
      Require(flag || numbers.values.at(numbers.offsets[i]) == number);
    }
  }
  Require(num_bad == ids.num_bad);
}

// Short cuts and times must agree with the C library.
void FuzzNumerals(const Column& column, std::string_view separator) {
  const Rules rules{separator, {"NA"}, '.', "\1"};
  const auto times = ParseTimes(column, rules, 1000, false);
  RequireOffsets(times.offsets, times.values.size());
  const auto exact = ParseTimes(column, rules, 1000, true);
  Require(exact.offsets == times.offsets);
  for (size_t i = 0; i < exact.values.size(); ++i) {
    const int64_t time = exact.values[i], second = 1'000'000'000;
    Require(time == INT64_MAX || time / second - (time % second < 0) == times.values[i]);
  }
  const auto numbers = ParseNumbers(column, rules);
  std::vector<int64_t> integers;
  const bool plain = ParsePlainIntegers(column, integers);
  for (int64_t i = 0; i < column.num_cells; ++i) {
    const std::string cell(column.at(i));
    Require(!plain || cell.empty() || std::to_string(integers[i]) == cell);
    if (cell.find_first_not_of("0123456789.") == cell.npos &&
        numbers.offsets[i + 1] > numbers.offsets[i]) {
      const float number = std::strtod(cell.c_str(), nullptr);
      Require(numbers.values[numbers.offsets[i]] == number);
    }
    if (Time time; cell.size() == 10 && ParseIsoTime(cell, time)) {
      std::tm day{};
      Require(strptime(cell.c_str(), "%Y-%m-%d", &day) && timegm(&day) == time.seconds);
    }
  }
}

// The cells' bytes serve as ids, and as numbers.
void FuzzDerived(const Column& column, int32_t max_length) {
  using namespace tpuinput::derived;
  const std::vector<int32_t> ids(column.data.begin(), column.data.end()), ones(column.num_cells);
  const Feature lists{ids.data(), column.offsets};
  const auto crossed = Cross({lists, {ones.data(), nullptr}, lists}, ones.size(), 7, max_length);
  RequireOffsets(crossed.offsets, crossed.ids.size());
  for (int64_t i = 0; i < column.num_cells; ++i) {
    const int64_t count = column.at(i).size() * column.at(i).size();
    Require(crossed.offsets[i + 1] - crossed.offsets[i] == (count > max_length ? 0 : count));
  }
  const std::vector<float> values(ids.begin(), ids.end());
  std::vector<float> cuts(values.begin(), values.begin() + values.size() / 2);
  std::sort(cuts.begin(), cuts.end());
  const auto buckets = Buckets(values.data(), values.size(), cuts);
  for (size_t i = 0; i < values.size(); ++i)
    Require(buckets[i] == std::upper_bound(cuts.begin(), cuts.end(), values[i]) - cuts.begin());
}

// Any bytes, written as Python writes a list of them, must come back.
void FuzzList(const Column& column) {
  std::string list = "[", joined;
  for (int64_t i = 0; i < column.num_cells; ++i) {
    list += "b'";
    for (int64_t at = column.offsets[i]; at < column.offsets[i + 1]; ++at) {
      const uint8_t c = joined.append(1, column.data[at]).back();
      const char hex[] = {'\\', 'x', "0123456789abcdef"[c >> 4], "0123456789abcdef"[c & 15], 0};
      list += c == '\'' || c == '\\' || c > 126 ? hex : std::string(1, c);
    }
    list += "', ";
  }
  list += ']';
  const int64_t cuts[] = {0, static_cast<int64_t>(list.size())};
  WordTable table;
  const auto words = SplitWords({list, cuts, 1}, {",", {}, '.', "\1"}, Spaces::kKeep, false, table);
  std::string found;
  for (int32_t number : words.values) found += Of(table).at(number);
  joined.erase(std::remove(joined.begin(), joined.end(), ','), joined.end());
  Require(!words.num_bad && found == joined);
}

// The table must number words as a map does, and rank them in the map's order.
void FuzzTable(const Column& words) {
  WordTable table;
  std::vector<int32_t> numbers(words.num_cells), found(words.num_cells);
  table.Add(words, numbers.data());
  table.Find(words, found.data());
  std::map<std::string_view, int32_t> plain;
  for (int64_t i = 0; i < words.num_cells; ++i) {
    const auto word = words.at(i);
    Require(plain.emplace(word, plain.size()).first->second == numbers[i] &&
            found[i] == numbers[i]);
  }
  const std::vector<int64_t> ones(table.size(), 1);
  auto next = plain.begin();
  for (int32_t number : RankWords(Of(table), ones.data(), 1)) Require(number == next++->second);
}

// Counting must find the rows that tidying finds, and a cut anywhere must change nothing.
void FuzzRows(std::string_view text, uint8_t bits, uint8_t more) {
  const std::string delimiters[] = {",", "\t", "::", " "};
  const auto bit = [&](int i) { return (bits >> i & 1) != 0; };
  const int kind = bits & 3;
  const Dialect dialect{delimiters[kind], 1 + more % 4, bit(2),   bit(3), bit(4),
                        bit(5),           bit(6),       SIZE_MAX, bit(7)};
  const Rows whole = FindRows(text, true, dialect, INT64_MAX, true);
  const Rows counted = FindRows(text, true, dialect, INT64_MAX, false);
  Require(counted.lines.size() >= whole.lines.size());
  Require(std::equal(whole.lines.begin(), whole.lines.end(), counted.lines.begin()));
  if (whole.fault == RowFault::kNone) {
    Require(counted.lines == whole.lines && whole.bytes_used == static_cast<int64_t>(text.size()));
  }
  std::vector<int64_t> cuts = counted.starts;
  cuts.push_back(counted.bytes_used);
  const int64_t rows = counted.starts.size(), sound = whole.starts.size();
  const auto miscounted = MiscountedRows({text, cuts.data(), rows}, dialect);
  const bool is_next = !miscounted.empty() && miscounted[0] <= sound;
  Require(is_next == (whole.fault == RowFault::kCellCount) && (!is_next || miscounted[0] == sound));
  Rows head = FindRows(text.substr(0, more / 4), false, dialect, INT64_MAX, true);
  const Rows tail = FindRows(text.substr(head.bytes_used), true, dialect, INT64_MAX, true);
  head.tidy.insert(head.tidy.end(), tail.tidy.begin(), tail.tidy.end());
  for (int64_t line : tail.lines) head.lines.push_back(head.lines_used + line);
  Require(head.tidy == whole.tidy && head.lines == whole.lines && tail.fault == whole.fault);
}

// Text that splits must be its cells, joined again.
void FuzzSplit(std::string_view text, int64_t num_cells) {
  const int64_t rows = std::count(text.begin(), text.end(), '\n');
  std::vector<int64_t> places(num_cells), offsets(num_cells * (rows + 1));
  for (int64_t place = 0; place < num_cells; ++place) places[place] = place;
  std::vector<char> data(text.size() + kSplitSlack);
  std::vector<uint32_t> ends(rows * num_cells + kSplitSlack);
  if (!SplitPlain(text, ',', rows, num_cells, places, {data.data(), offsets.data(), ends.data()}))
    return;
  std::string joined;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t place : places) {
      const int64_t* cut = &offsets[place * (rows + 1) + row];
      joined.append(data.data() + cut[0], cut[1] - cut[0]);
      joined += place + 1 < num_cells ? ',' : '\n';
    }
  }
  Require(joined == text);
}

void FuzzExamples(const Column& records) {
  const Examples examples = ParseExamples(records, {"", "a", "b"});
  const int64_t bad_record = ParseExamples(records, {}).bad_record;
  Require(bad_record < 0 || (examples.bad_record >= 0 && examples.bad_record <= bad_record));
  if (examples.bad_record >= 0) return;
  for (const ExampleColumn& column : examples.columns) {
    Require(column.integers.empty() || column.floats.empty());
    RequireOffsets(column.offsets, column.integers.size() + column.floats.size());
  }
}

}  // namespace

// Two bytes of options come first. For cells and records, a byte of 0xfe ends each one.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  if (size < 2) return 0;
  const std::string_view text(reinterpret_cast<const char*>(input) + 2, size - 2);
  FuzzRows(text, input[0], input[1]);
  FuzzSplit(text, 1 + input[1] % 4);
  for (const std::string& key : JsonKeys(text)) Require(text.find(key) != text.npos);
  Require(FindRecords(text, 99).offsets.back() <= static_cast<int64_t>(text.size()));
  const size_t cut = input[0] % (text.size() + 1);
  Require(Crc32c(text.substr(cut), Crc32c(text.substr(0, cut), 0)) == Crc32c(text, 0));
  tpuinput::parquet::ThriftIntegers found;
  FindIntegers(text, {1, 0x101}, found);
  Require(tpuinput::parquet::SnappyHead(text, input[0]).size() <= input[0]);
  Require(tpuinput::parquet::CountZeroLevels(text, 1 + input[0] % 8, input[1]) <= input[1]);

  std::vector<char> data;
  std::vector<int64_t> offsets{0};
  for (char c : text) {
    if (c == '\xfe') {
      offsets.push_back(static_cast<int64_t>(data.size()));
    } else {
      data.push_back(c);
    }
  }
  offsets.push_back(static_cast<int64_t>(data.size()));
  data.shrink_to_fit();  // So that AddressSanitizer sees a read past the end.
  const Column column{
      {data.data(), data.size()}, offsets.data(), static_cast<int64_t>(offsets.size()) - 1};
  const std::string_view separators[] = {"", "|", ",", " ", ", ", "::"};
  FuzzCells(column, separators[input[0] % 6], input[1] & 1);
  FuzzNumerals(column, separators[input[0] % 6]);
  FuzzDerived(column, 1 + input[1]);
  FuzzList(column);
  FuzzTable(column);
  FuzzExamples(column);
  OpenRecords(column);
  return 0;
}
