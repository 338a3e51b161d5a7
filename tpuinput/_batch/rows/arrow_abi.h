// Arrow's C data interface, whose two structs its specification fixes for good.
#pragma once

#include <cstdint>

namespace tpuinput::rows {

inline constexpr int64_t kNullable = 2;

struct ArrowSchema {
  const char *format, *name, *metadata;
  int64_t flags, n_children;
  ArrowSchema **children, *dictionary;
  void (*release)(ArrowSchema*);
  void* private_data;
};

struct ArrowArray {
  int64_t length, null_count, offset, n_buffers, n_children;
  const void** buffers;
  ArrowArray **children, *dictionary;
  void (*release)(ArrowArray*);
  void* private_data;
};

// Frees one that was made with `new`. A consumer that took its content has cleared `release`.
template <typename Struct>
void Dispose(Struct* given) {
  if (given->release) given->release(given);
  delete given;
}

}  // namespace tpuinput::rows
