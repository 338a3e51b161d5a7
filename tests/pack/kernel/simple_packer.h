// A packer that is plainly right, for the kernel to be compared with.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pack.h"

namespace tpuinput::testing {

// Packs the case that `bytes` stand for on each of the kernel's paths, and aborts with a message
// if a result is not the simple packer's. Returns the kernel's status.
Status CheckCase(const uint8_t* bytes, size_t size);

}  // namespace tpuinput::testing
