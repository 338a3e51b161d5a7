// A time in text, as the time since 1970 in UTC.

#pragma once

#include <cstdint>
#include <string_view>

namespace tpuinput::cells {

struct Time {
  int64_t seconds = 0;      // Rounded down.
  int64_t nanoseconds = 0;  // The rest. Any finer digits are left out.

  // A time that int64 cannot hold in nanoseconds gives the largest int64.
  int64_t InNanoseconds() const;
};

// ISO 8601: a calendar date, and after "T" or a space any of the hour, minute and second. With no
// zone it is UTC. The zone may follow a space, and may be "UTC". A leap second counts as second 59.
bool ParseIsoTime(std::string_view text, Time& time);

// Digits with an optional "-" and fraction, in a unit of which `per_second` make a second.
bool ParseUnixTime(std::string_view text, char decimal, int64_t per_second, Time& time);

}  // namespace tpuinput::cells
