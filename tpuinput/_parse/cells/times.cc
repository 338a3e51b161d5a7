#include "times.h"

#include <algorithm>
#include <charconv>

namespace tpuinput::cells {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr int64_t kNanoseconds = 1'000'000'000;  // In a second.

// Returns the nanoseconds in the digits after the decimal mark, of a unit that has `in_unit`.
int64_t Fraction(std::string_view digits, int64_t in_unit) {
  int64_t found = 0;
  for (const char digit : digits) found += (digit - '0') * (in_unit /= 10);
  return found;
}

// Takes text from the front. A call that returns false has taken nothing.
struct Reader {
  std::string_view rest;

  bool OneOf(std::string_view marks) {
    if (rest.empty() || marks.find(rest[0]) == marks.npos) return false;
    rest.remove_prefix(1);
    return true;
  }

  // `mark`, which may be empty, and then so many digits.
  bool Number(std::string_view mark, size_t digits, int& number) {
    if (rest.size() < mark.size() + digits || rest.substr(0, mark.size()) != mark) return false;
    int found = 0;
    for (char c : rest.substr(mark.size(), digits)) {
      if (c < '0' || c > '9') return false;
      found = 10 * found + c - '0';
    }
    rest.remove_prefix(mark.size() + digits);
    number = found;
    return true;
  }
};

// Returns the days from 1970 to the first of a month. The year is from 0, and the month 1 to 13.
int64_t DaysBefore(int year, int month) {
  constexpr int kBeforeMonth[] = {0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365};
  const int past = year + 399 + (month > 2);  // Years whose February has passed, 400 too many.
  const int leap_days = past / 4 - past / 100 + past / 400 - 574;
  return int64_t{365} * (year - 1970) + leap_days + kBeforeMonth[month - 1];
}

bool ReadZone(Reader& reader, int& minutes_east) {
  minutes_east = 0;
  if (reader.rest.empty()) return true;
  reader.OneOf(" ");
  if (reader.rest == "Z" || reader.rest == "z" || reader.rest == "UTC") return true;
  int hours, minutes = 0;
  const bool west = reader.Number("-", 2, hours);
  if (!west && !reader.Number("+", 2, hours)) return false;
  if (!reader.Number(":", 2, minutes)) reader.Number("", 2, minutes);
  minutes_east = (west ? -1 : 1) * (60 * hours + minutes);
  return reader.rest.empty() && hours < 24 && minutes < 60;
}

}  // namespace

int64_t Time::InNanoseconds() const {
  constexpr int64_t kMost = INT64_MAX / kNanoseconds;
  return -kMost < seconds && seconds < kMost ? seconds * kNanoseconds + nanoseconds : INT64_MAX;
}

bool ParseIsoTime(std::string_view text, Time& time) {
  time = {};
  Reader reader{text};
  const bool extended = text.size() > 4 && text[4] == '-';
  const std::string_view dash = extended ? "-" : "", colon = extended ? ":" : "";
  int year, month, day, hour = 0, minute = 0, second = 0, east = 0;
  if (!reader.Number("", 4, year) || !reader.Number(dash, 2, month) || !reader.Number(dash, 2, day))
    return false;
  if (!reader.rest.empty() || !extended) {  // Eight digits alone are an integer.
    if (!reader.OneOf("Tt ") || !reader.Number("", 2, hour)) return false;
    if (reader.Number(colon, 2, minute) && reader.Number(colon, 2, second) && reader.OneOf(".,")) {
      const std::string_view digits = reader.rest.substr(0, reader.rest.find_first_not_of(kDigits));
      if (digits.empty()) return false;
      time.nanoseconds = Fraction(digits, kNanoseconds);
      reader.rest.remove_prefix(digits.size());
    }
    if (!ReadZone(reader, east)) return false;
  }
  if (month < 1 || month > 12 || day < 1 || hour > 23 || minute > 59 || second > 60) return false;
  const int64_t days = DaysBefore(year, month) + day - 1;
  time.seconds = ((days * 24 + hour) * 60 + minute - east) * 60 + second - (second == 60);
  if (second == 60) time.nanoseconds = kNanoseconds - 1;  // So that it follows all of second 59.
  return days < DaysBefore(year, month + 1);
}

bool ParseUnixTime(std::string_view text, char decimal, int64_t per_second, Time& time) {
  int64_t units;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), units);
  if (error != std::errc()) return false;
  const std::string_view rest = text.substr(end - text.data());
  if (!rest.empty() && (rest[0] != decimal || rest.find_first_not_of(kDigits, 1) != rest.npos))
    return false;
  const int64_t in_unit = kNanoseconds / per_second;
  int64_t fraction = rest.empty() ? 0 : Fraction(rest.substr(1), in_unit);
  if (text[0] == '-' && rest.find_first_not_of('0', 1) != rest.npos) {
    if (units == INT64_MIN) return false;
    --units;
    fraction = in_unit - std::max<int64_t>(fraction, 1);
  }
  const int64_t over = units % per_second;
  time = {units / per_second - (over < 0), (over + per_second * (over < 0)) * in_unit + fraction};
  return true;
}

}  // namespace tpuinput::cells
