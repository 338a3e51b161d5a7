// What a path includes before it turns its instructions on. Anything defined here can be shared
// with other files by the linker, and so must run on every CPU.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#include "../loops.h"
#include "../row_scale.h"
#include "../scratch.h"

#define TPUINPUT_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define TPUINPUT_BEGIN_TARGET(names) \
  TPUINPUT_PRAGMA(clang attribute push(__attribute__((target(names))), apply_to = function))
#define TPUINPUT_END_TARGET TPUINPUT_PRAGMA(clang attribute pop)
#else
#define TPUINPUT_BEGIN_TARGET(names) \
  TPUINPUT_PRAGMA(GCC push_options) TPUINPUT_PRAGMA(GCC target(names))
#define TPUINPUT_END_TARGET TPUINPUT_PRAGMA(GCC pop_options)
#endif
