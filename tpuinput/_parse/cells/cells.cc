#include "cells.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "lists.h"
#include "times.h"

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

bool IsAmong(std::string_view text, const std::vector<std::string>& words) {
  return std::find(words.begin(), words.end(), text) != words.end();
}

template <typename Take>
void Split(std::string_view text, std::string_view separator, Take take) {
  while (true) {
    const size_t end = separator.empty() ? kNone : text.find(separator);
    take(text.substr(0, end));
    if (end == kNone) return;
    text.remove_prefix(end + separator.size());
  }
}

// Calls `take` on each item of a cell, given what `list` made of it.
template <typename T, typename Take>
void ForEachItem(std::string_view cell, Listed listed, const ListReader& list, const Rules& rules,
                 Parsed<T>& parsed, Take take) {
  if (!rules.missing.empty() && IsAmong(Trim(cell), rules.missing)) return take(cell);
  if (listed == Listed::kNo) return Split(cell, rules.separator, take);
  if (listed == Listed::kUnreadable) return parsed.Refuse(cell);
  for (std::string_view item : list.items) {
    const auto separator = rules.parts_quoted || !list.IsQuoted(item) ? rules.separator : "";
    item.data() ? Split(item, separator, take) : parsed.KeepPlace(parsed.nulls);
  }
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

bool ParseDecimal(std::string_view text, char decimal, uint64_t& magnitude, bool& minus) {
  minus = !text.empty() && text[0] == '-';
  if (minus || (!text.empty() && text[0] == '+')) text.remove_prefix(1);
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), magnitude);
  if (error != std::errc()) return false;
  text.remove_prefix(end - text.data());
  return text.empty() || (text[0] == decimal && text.find_first_not_of('0', 1) == kNone);
}

bool EqualsLower(std::string_view text, std::string_view lower) {
  return std::equal(text.begin(), text.end(), lower.begin(), lower.end(),
                    [](char a, char b) { return (a | 0x20) == b; });
}

bool IsBoolean(std::string_view text) {
  return EqualsLower(text, "true") || EqualsLower(text, "false");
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
  if (ParseDecimal(text, '.', magnitude, minus)) {
    number = minus ? -static_cast<double>(magnitude) : static_cast<double>(magnitude);
    return true;
  }
  if (IsBoolean(text)) {
    number = text.size() == 4;
    return true;
  }
  if (text.size() > 1 && text[0] == '+' && text[1] != '-' && text[1] != '+') text.remove_prefix(1);
  if (text.back() == ')') return false;  // As in nan(1).
#ifdef __cpp_lib_to_chars                // libc++ has no from_chars for floats before LLVM 20.
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc::result_out_of_range) return stop == text.data() + text.size();
#endif
  const std::string terminated(text);
  char* end;
  number = std::strtod(terminated.c_str(), &end);
  return text.find_first_of("xX") == kNone && end == terminated.c_str() + terminated.size();
}

bool AppendDigits(std::string_view text, uint64_t& number) {
  bool valid = true;
  for (char c : text) {
    valid &= static_cast<uint8_t>(c - '0') < 10;
    number = 10 * number + static_cast<uint8_t>(c - '0');
  }
  return valid;
}

// Digits on both sides of the mark. So few are exact in a double, so one division rounds rightly.
bool ParseShortFraction(std::string_view text, char decimal, double& number) {
  static constexpr double kPowers[] = {1,   1e1, 1e2,  1e3,  1e4,  1e5,  1e6, 1e7,
                                       1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14};
  size_t mark = 0;
  while (mark < text.size() && text[mark] != decimal) ++mark;
  uint64_t digits = 0;
  if (text.size() > 16 || !mark || mark + 1 >= text.size() ||
      !AppendDigits(text.substr(0, mark), digits) || !AppendDigits(text.substr(mark + 1), digits))
    return false;
  number = static_cast<double>(digits) / kPowers[text.size() - mark - 1];
  return true;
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
Parsed<T> ParseColumn(const Column& column, const Rules& rules, ParseCell parse_cell) {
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
    } else if (size || kShortcut == Shortcut::kNone) {
      flush();
      parse_cell(column.data.substr(start, size), rules.lists[rules.lists.size() > 1 ? i : 0],
                 parsed);
      parsed.bad_cells.resize(parsed.num_bad, i);
      count = static_cast<int64_t>(parsed.values.size());
    }
    parsed.offsets[i + 1] = count;
  }
  flush();
  return parsed;
}

}  // namespace

Parsed<uint64_t> ParseIds(const Column& column, const Rules& rules, bool hex,
                          std::vector<int64_t>& negatives) {
  ListReader list;
  const auto parse_cell = [&](std::string_view cell, bool lists, Parsed<uint64_t>& parsed) {
    const auto add = [&](std::string_view item) {
      uint64_t id;
      bool minus = false;
      const bool valid = hex ? ParseHex(item, id) : ParseDecimal(item, rules.decimal, id, minus);
      if (!valid || (minus && id > uint64_t{1} << 63)) return false;
      if (minus && id) negatives.push_back(static_cast<int64_t>(parsed.values.size()));
      parsed.values.push_back(minus ? 0 - id : id);
      return true;
    };
    if (rules.separator.empty() && add(cell)) return;
    ForEachItem(cell, lists ? list.Numerals(cell) : Listed::kNo, list, rules, parsed,
                [&](auto item) {
                  if ((item = Trim(item)).empty() || add(item)) return;
                  if (IsAmong(item, rules.missing) || EqualsLower(item, "nan"))
                    return parsed.KeepPlace(parsed.missing);
                  IsBoolean(item) ? parsed.values.push_back(item.size() == 4) : parsed.Refuse(item);
                });
  };
  return hex ? ParseColumn<uint64_t, Shortcut::kHex>(column, rules, parse_cell)
             : ParseColumn<uint64_t, Shortcut::kDecimal>(column, rules, parse_cell);
}

Parsed<float> ParseNumbers(const Column& column, const Rules& rules) {
  ListReader list;
  return ParseColumn<float, Shortcut::kDecimal>(
      column, rules, [&](auto cell, bool lists, auto& parsed) {
        if (double number; rules.separator.empty() && !IsAmong(cell, rules.missing) &&
                           ParseShortFraction(cell, rules.decimal, number))
          return parsed.values.push_back(static_cast<float>(number));
        ForEachItem(
            cell, lists ? list.Numerals(cell) : Listed::kNo, list, rules, parsed, [&](auto item) {
              double number = NAN;
              if ((item = Trim(item)).empty()) return;
              const bool valid =
                  IsAmong(item, rules.missing) || ParseNumber(item, rules.decimal, number);
              valid ? parsed.values.push_back(static_cast<float>(number)) : parsed.Refuse(item);
            });
      });
}

Parsed<int64_t> ParseTimes(const Column& column, const Rules& rules, int64_t per_second,
                           bool in_nanoseconds) {
  ListReader list;
  return ParseColumn<int64_t, Shortcut::kNone>(
      column, rules, [&](auto cell, bool lists, auto& parsed) {
        const Listed listed = lists ? list.Words(cell, rules.separator) : Listed::kNo;
        ForEachItem(cell, listed, list, rules, parsed, [&](auto item) {
          if ((item = Trim(item)).empty()) return;
          if (IsAmong(item, rules.missing) || EqualsLower(item, "nan") || EqualsLower(item, "nat"))
            return parsed.KeepPlace(parsed.missing);
          Time time;
          const bool valid = (per_second && ParseUnixTime(item, rules.decimal, per_second, time)) ||
                             ParseIsoTime(item, time);
          if (!valid) return parsed.Refuse(item);
          parsed.values.push_back(in_nanoseconds ? time.InNanoseconds() : time.seconds);
        });
      });
}

bool ParsePlainIntegers(const Column& column, std::vector<int64_t>& numbers) {
  numbers.assign(column.num_cells, INT64_MIN);
  for (int64_t i = 0; i < column.num_cells; ++i) {
    std::string_view cell = column.at(i);
    if (cell.empty()) continue;
    const bool minus = cell[0] == '-';
    cell.remove_prefix(minus);
    uint64_t magnitude = 0;
    if (cell.empty() || cell.size() > 18 || !AppendDigits(cell, magnitude)) return false;
    if (cell[0] == '0' && (minus || cell.size() > 1)) return false;
    numbers[i] = (minus ? -1 : 1) * static_cast<int64_t>(magnitude);
  }
  return true;
}

Parsed<int32_t> SplitWords(const Column& column, const Rules& rules, Spaces spaces, bool keep_empty,
                           WordTable& distinct) {
  // Most columns have one plain word a cell, which is numbered where it lies.
  std::vector<int64_t> cuts(column.num_cells + 2, column.offsets[0]);
  Parsed<int32_t> parsed;
  parsed.offsets.resize(column.num_cells + 1);
  bool plain = rules.separator.empty() && !keep_empty;
  for (int64_t i = 0, count = 0; plain && i < column.num_cells; ++i) {
    const int64_t start = column.offsets[i], end = cuts[count + 1] = column.offsets[i + 1];
    parsed.offsets[i + 1] = count += end > start;
    if (end == start) continue;
    const uint8_t first = column.data[start], last = column.data[end - 1];
    plain = first > ' ' && last > ' ' && last != ']' && last != ')' && last != '}';
  }
  std::string words;
  if (plain) {
    parsed.values.resize(parsed.offsets.back());
  } else {
    ListReader list;
    cuts.assign(1, 0);
    parsed =
        ParseColumn<int32_t, Shortcut::kNone>(column, rules, [&](auto cell, bool lists, auto& own) {
          if (spaces == Spaces::kStripCells) cell = Trim(cell);
          const Listed listed = lists ? list.Words(cell, rules.separator) : Listed::kNo;
          ForEachItem(cell, listed, list, rules, own, [&](std::string_view word) {
            if (spaces == Spaces::kStripWords) word = Trim(word);
            if (word.empty() && !keep_empty) return;
            cuts.resize(own.values.size() + 1, cuts.back());  // A null has an empty word.
            cuts.push_back(static_cast<int64_t>(words.append(word).size()));
            own.values.emplace_back();
          });
        });
    cuts.resize(parsed.values.size() + 1, cuts.back());
  }
  distinct.Add({plain ? column.data : words, cuts.data(), parsed.offsets.back()},
               parsed.values.data());
  return parsed;
}

std::vector<int64_t> OddWords(const Column& words, const std::vector<std::string>& marked) {
  std::vector<int64_t> odd;
  for (int64_t i = 0; i < words.num_cells; ++i) {
    const auto word = words.at(i);
    if (word.empty()) continue;
    const uint8_t first = word.front(), last = word.back();
    int points = 0, marks = 0;
    for (char c : word) points += c == '.' || c == ',', marks += c == '+' || c == ':';
    const bool is_float = points == 1 && first <= '9' && (last == '0' || last == '.');
    const bool has_mark = marks && last <= '9' && (points || first <= '9');
    if (first <= ' ' || last <= ' ' || first == '=' || is_float || has_mark || IsBoolean(word) ||
        (marks && word.find("dtype: ") != kNone) || IsAmong(word, marked)) {
      odd.push_back(i);
    }
  }
  return odd;
}

}  // namespace tpuinput::cells
