// Reads untrusted bytes.

#pragma once

#include <cstdint>
#include <cstring>
#include <exception>
#include <string_view>

namespace tpuinput::parquet {

// Thrown for whatever is odd or damaged. Arrow then decodes the rows, or words the error.
struct Doubt : std::exception {};

inline void Require(bool holds) {
  if (!holds) throw Doubt();
}

template <typename T>
T Load(const void* from) {  // Parquet is little-endian, as all our CPUs are.
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Takes from the front of some bytes. Past their end it gives zeros, and is no longer `ok`.
struct Cursor {
  std::string_view rest;
  bool ok = true;

  std::string_view Bytes(uint64_t size) {
    ok &= size <= rest.size();
    const std::string_view bytes = rest.substr(0, size);
    rest.remove_prefix(bytes.size());
    return bytes;
  }

  uint64_t LittleEndian(int size) {
    uint64_t value = 0, shift = 0;
    for (uint8_t byte : Bytes(size)) value |= uint64_t{byte} << 8 * shift++;
    return value;
  }

  uint8_t Byte() { return static_cast<uint8_t>(LittleEndian(1)); }

  uint64_t Varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const uint64_t byte = Byte();
      value |= (byte & 127) << shift;
      if (byte < 128) return value;
    }
    ok = false;
    return 0;
  }

  int64_t Zigzag() {
    const uint64_t value = Varint();
    return static_cast<int64_t>(value >> 1 ^ -(value & 1));
  }
};

}  // namespace tpuinput::parquet
