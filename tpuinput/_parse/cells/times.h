// A time in text, as the seconds since 1970 in UTC, rounded down.

#pragma once

#include <cstdint>
#include <string_view>

namespace tpuinput::cells {

// ISO 8601: a calendar date, and after "T" or a space any of the hour, minute and second. With no
// zone it is UTC. The zone may follow a space, and may be "UTC". A leap second counts as second 59.
bool ParseIsoTime(std::string_view text, int64_t& seconds);

// Digits with an optional "-" and fraction, in a unit of which `per_second` make a second.
bool ParseUnixTime(std::string_view text, char decimal, int64_t per_second, int64_t& seconds);

}  // namespace tpuinput::cells
