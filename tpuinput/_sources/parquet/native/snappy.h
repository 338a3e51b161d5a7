// Snappy's raw format. Arrow has it too, but only behind a call of Python for each page.

#pragma once

#include <cstddef>
#include <string_view>

namespace tpuinput::parquet {

// Fills `to` with exactly `size` bytes, or throws Doubt.
void Unsnappy(std::string_view stored, char* to, size_t size);

}  // namespace tpuinput::parquet
