// Memory that is kept for reuse, because faulting in fresh pages takes longer than packing.
#pragma once

#include <cstddef>

namespace tpuinput {

// Page-aligned memory. Another Block can get it only after this one is destroyed.
class Block {
 public:
  // A zeroed block is always fresh from the system, which backs only the pages that are touched.
  // Any other holds stale data. Throws std::bad_alloc.
  explicit Block(size_t bytes, bool zeroed = false);
  ~Block();
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  char* data() const { return data_; }

 private:
  char* data_;
  size_t capacity_;
  bool reusable_;
};

// While it lives, freed blocks of so many more bytes are kept, for work that comes in bursts.
class Reservation {
 public:
  explicit Reservation(size_t bytes);
  ~Reservation();
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;

 private:
  const size_t bytes_;
};

}  // namespace tpuinput
