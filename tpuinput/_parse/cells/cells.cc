#include "cells.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <string>

#include "lists.h"

namespace tpuinput::cells {
namespace {

constexpr size_t kNone = std::string_view::npos;

constexpr std::array<uint8_t, 256> kHexDigits = [] {
  std::array<uint8_t, 256> digits{};
  for (int c = 0; c < 256; ++c) digits[c] = 0xff;
  for (int d = 0; d < 10; ++d) digits['0' + d] = d;
  for (int d = 0; d < 6; ++d) digits['a' + d] = digits['A' + d] = 10 + d;
  return digits;
}();

template <typename Take>
void Split(std::string_view text, std::string_view separator, Take take) {
  while (true) {
    const size_t end = separator.empty() ? kNone : text.find(separator);
    take(text.substr(0, end));
    if (end == kNone) return;
    text.remove_prefix(end + separator.size());
  }
}

// Calls `take` on each item of a cell of numbers. Returns false for a list that cannot be read.
template <typename Take>
bool SplitNumerals(ListReader& list, std::string_view cell, std::string_view separator, Take take) {
  const Listed listed = list.Numerals(cell, separator);
  if (listed == Listed::kYes) std::for_each(list.items().begin(), list.items().end(), take);
  if (listed == Listed::kNo) {
    Split(Trim(cell), separator, [&](std::string_view item) {
      item = Trim(item);
      if (!item.empty()) take(item);
    });
  }
  return listed != Listed::kUnreadable;
}

// Eight digits at once, as hashed ids mostly have. No ASCII byte's sum carries into the next.
bool ParseEightHex(const char* text, uint64_t& id) {
  constexpr uint64_t kEach = 0x0101010101010101, kHigh = 0x80 * kEach;
  const auto byte = [&](int i) { return uint64_t{static_cast<uint8_t>(text[i])} << (56 - 8 * i); };
  const uint64_t bytes =
      byte(0) | byte(1) | byte(2) | byte(3) | byte(4) | byte(5) | byte(6) | byte(7);
  const auto within = [](uint64_t x, uint64_t low, uint64_t high) {
    return (x + (0x80 - low) * kEach) & ~(x + (0x7f - high) * kEach) & kHigh;
  };
  const uint64_t letters = within(bytes | 0x20 * kEach, 'a', 'f');
  id = (bytes & 0x0f * kEach) + (letters >> 7) * 9;
  id = (id | id >> 4) & 0x00ff00ff00ff00ff;
  id = (id | id >> 8) & 0x0000ffff0000ffff;
  id = (id | id >> 16) & 0xffffffff;
  return ((letters | within(bytes, '0', '9')) & ~bytes) == kHigh;
}

// Up to eight plain digits, as counts mostly are. It takes the same steps whatever their number,
// which a branch predictor cannot guess. Eight bytes from `text` on must be readable.
bool ParseShortDecimal(const char* text, size_t size, uint64_t& number) {
  constexpr uint64_t kEach = 0x0101010101010101;
  const auto byte = [&](int i) { return uint64_t{static_cast<uint8_t>(text[i])} << 8 * i; };
  uint64_t digits = byte(0) | byte(1) | byte(2) | byte(3) | byte(4) | byte(5) | byte(6) | byte(7);
  digits = (digits ^ '0' * kEach) << (4 * (8 - size)) << (4 * (8 - size));  // 64 is no shift.
  if ((digits | (digits + 0x76 * kEach)) & 0x80 * kEach) return false;
  digits = (digits * 10 + (digits >> 8)) & 0x00ff00ff00ff00ff;
  digits = (digits * 100 + (digits >> 16)) & 0x0000ffff0000ffff;
  number = (digits * 10000 + (digits >> 32)) & 0xffffffff;
  return true;
}

bool ParseHex(std::string_view text, uint64_t& id) {
  if (text.size() > 2 && text[0] == '0' && (text[1] | 0x20) == 'x') text.remove_prefix(2);
  while (text.size() > 16 && text[0] == '0') text.remove_prefix(1);
  uint8_t seen = 0;
  id = 0;
  for (char c : text) {
    const uint8_t digit = kHexDigits[static_cast<uint8_t>(c)];
    seen |= digit;
    id = id << 4 | digit;
  }
  return !text.empty() && text.size() <= 16 && seen < 16;
}

bool ParseDecimal(std::string_view text, uint64_t& magnitude, bool& minus) {
  minus = !text.empty() && text[0] == '-';
  if (minus || (!text.empty() && text[0] == '+')) text.remove_prefix(1);
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), magnitude);
  if (error != std::errc()) return false;
  text.remove_prefix(end - text.data());
  return text.empty() || (text[0] == '.' && text.find_first_not_of('0', 1) == kNone);
}

bool EqualsLower(std::string_view text, std::string_view lower) {
  return std::equal(text.begin(), text.end(), lower.begin(), lower.end(),
                    [](char a, char b) { return (a | 0x20) == b; });
}

bool ParseNumber(std::string_view text, char decimal, double& number) {
  std::string copy;
  if (decimal != '.') {
    if (text.find('.') != kNone) return false;
    copy = text;
    std::replace(copy.begin(), copy.end(), decimal, '.');
    text = copy;
  }
  uint64_t magnitude;
  bool minus;
  if (ParseDecimal(text, magnitude, minus)) {
    number = minus ? -static_cast<double>(magnitude) : static_cast<double>(magnitude);
    return true;
  }
  if (EqualsLower(text, "true") || EqualsLower(text, "false")) {
    number = text.size() == 4;
    return true;
  }
  if (text.size() > 1 && text[0] == '+' && text[1] != '-') text.remove_prefix(1);
#ifdef __cpp_lib_to_chars
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
#else  // libc++ has no from_chars for floats before LLVM 20.
  const std::string terminated(text);
  char* end;
  number = std::strtod(terminated.c_str(), &end);
  return !text.empty() && text.find_first_of("xX") == kNone &&
         end == terminated.c_str() + terminated.size();
#endif
}

enum class Shortcut { kNone, kHex, kDecimal };

// Parses a cell that is empty or holds one value of the usual kind. Returns false for any other.
template <Shortcut kShortcut>
bool TakeShortcut(std::string_view data, size_t start, size_t size, uint64_t& value) {
  if (kShortcut == Shortcut::kNone || start + 8 > data.size() || size > 8) return false;
  const char* cell = data.data() + start;
  if (kShortcut == Shortcut::kDecimal) return ParseShortDecimal(cell, size, value);
  return (ParseEightHex(cell, value) & (size == 8)) | (size == 0);
}

template <typename T, Shortcut kShortcut, typename ParseCell>
Parsed<T> ParseColumn(const Column& column, ParseCell parse_cell) {
  Parsed<T> parsed;
  parsed.offsets.resize(column.num_cells + 1);
  // Shortcuts fill a small run, since writing there needs no check of room and no branch.
  constexpr int kRun = 256;
  T run[kRun];
  int held = 0;
  int64_t count = 0;
  parsed.values.reserve(column.num_cells);
  const auto flush = [&] {
    parsed.values.insert(parsed.values.end(), run, run + held);
    held = 0;
  };
  for (int64_t i = 0; i < column.num_cells; ++i) {
    const size_t start = column.offsets[i], size = column.offsets[i + 1] - start;
    if (uint64_t value = 0; TakeShortcut<kShortcut>(column.data, start, size, value)) {
      run[held] = static_cast<T>(static_cast<int64_t>(value));
      held += size > 0;
      count += size > 0;
      if (held == kRun) flush();
    } else if (size) {
      flush();
      parse_cell(column.data.substr(start, size), parsed);
      if (parsed.num_bad && parsed.bad_cell < 0) parsed.bad_cell = i;
      count = static_cast<int64_t>(parsed.values.size());
    }
    parsed.offsets[i + 1] = count;
  }
  flush();
  return parsed;
}

}  // namespace

Parsed<uint64_t> ParseIds(const Column& column, std::string_view separator, bool hex,
                          std::vector<int64_t>& negatives) {
  ListReader list;
  const auto parse_cell = [&](std::string_view cell, Parsed<uint64_t>& parsed) {
    const auto add = [&](std::string_view item) {
      uint64_t id;
      bool minus = false;
      const bool valid = hex ? ParseHex(item, id) : ParseDecimal(item, id, minus);
      if (!valid || (minus && id > uint64_t{1} << 63)) return false;
      if (minus && id) negatives.push_back(static_cast<int64_t>(parsed.values.size()));
      parsed.values.push_back(minus ? 0 - id : id);
      return true;
    };
    if (separator.empty() && add(cell)) return;
    const auto take = [&](std::string_view item) {
      if (!add(item)) parsed.Refuse(item);
    };
    if (!SplitNumerals(list, cell, separator, take)) parsed.Refuse(cell);
  };
  return hex ? ParseColumn<uint64_t, Shortcut::kHex>(column, parse_cell)
             : ParseColumn<uint64_t, Shortcut::kDecimal>(column, parse_cell);
}

Parsed<double> ParseNumbers(const Column& column, std::string_view separator, char decimal) {
  ListReader list;
  return ParseColumn<double, Shortcut::kDecimal>(column, [&](auto cell, auto& parsed) {
    const auto take = [&](std::string_view item) {
      double number;
      if (!ParseNumber(item, decimal, number)) return parsed.Refuse(item);
      parsed.values.push_back(number);
    };
    if (!SplitNumerals(list, cell, separator, take)) parsed.Refuse(cell);
  });
}

Parsed<int64_t> SplitWords(const Column& column, std::string_view separator, bool lists,
                           std::vector<char>& words) {
  ListReader list;
  words.reserve(column.offsets[column.num_cells] - column.offsets[0]);
  return ParseColumn<int64_t, Shortcut::kNone>(column, [&](std::string_view cell, auto& parsed) {
    const auto take = [&](std::string_view word) {
      words.insert(words.end(), word.begin(), word.end());
      if (!word.empty()) parsed.values.push_back(static_cast<int64_t>(words.size()));
    };
    const Listed listed = lists ? list.Words(cell, separator) : Listed::kNo;
    if (listed == Listed::kNo) Split(cell, separator, take);
    if (listed == Listed::kYes) std::for_each(list.items().begin(), list.items().end(), take);
    if (listed == Listed::kUnreadable) parsed.Refuse(cell);
  });
}

bool ArePlainWords(const Column& column, bool lists) {
  const int64_t first = column.offsets[0], size = column.offsets[column.num_cells] - first;
  const std::string_view text = column.data.substr(first, size);
  return !lists || (text.find(']') & text.find(')') & text.find('}')) == kNone;
}

std::vector<int64_t> FilledCells(const Column& column, std::vector<int64_t>& by_cell) {
  std::vector<int64_t> cuts(column.num_cells + 2, column.offsets[0]);
  by_cell.assign(column.num_cells + 1, 0);
  int64_t count = 0;
  for (int64_t i = 0; i < column.num_cells; ++i) {
    cuts[count + 1] = column.offsets[i + 1];
    by_cell[i + 1] = count += column.offsets[i + 1] > column.offsets[i];
  }
  cuts.resize(count + 1);
  return cuts;
}

}  // namespace tpuinput::cells
