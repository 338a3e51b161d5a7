// Memory for columns, which is freed with the last of those that use it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "block.h"

namespace tpuinput::rows {

using Owner = std::shared_ptr<const void>;

inline constexpr size_t kLine = 64;

// It starts on a cache line, and a whole one more may be read and written after its end.
struct Allocation {
  char* data = nullptr;
  Owner owner;

  template <typename T>
  T* As() const {
    return reinterpret_cast<T*>(data);
  }
};

inline size_t WithSlack(size_t bytes) { return (bytes / kLine + 2) * kLine; }

inline Allocation Allocate(size_t bytes) {
  constexpr size_t kReuseFrom = 128 << 10;  // From here on, malloc gives its pages back.
  if (bytes >= kReuseFrom) {
    const auto block = std::make_shared<Block>(WithSlack(bytes));
    return {block->data(), block};
  }
  const std::shared_ptr<char[]> small(new char[WithSlack(bytes) + kLine]);
  return {small.get() + -reinterpret_cast<uintptr_t>(small.get()) % kLine, small};
}

// Many columns in one allocation, which the next batch can then reuse whole. What does not fit in
// `capacity` gets memory of its own.
class Arena {
 public:
  explicit Arena(size_t capacity) : rest_(Allocate(capacity)), room_(capacity) {}

  Allocation Take(size_t bytes) {
    const size_t size = WithSlack(bytes);
    if (size > room_) return Allocate(bytes);
    const Allocation taken = rest_;
    rest_.data += size, room_ -= size;
    return taken;
  }

 private:
  Allocation rest_;
  size_t room_;
};

}  // namespace tpuinput::rows
