#include "snappy.h"

#include <algorithm>
#include <array>

#include "cursor.h"

namespace tpuinput::parquet {
namespace {

constexpr size_t kShort = 32;  // An element up to this long is copied as so many bytes.

struct Tag {
  uint8_t length;  // 255 for an element that is not short, or has an offset of four bytes.
  uint8_t size;    // Of the element, as it is stored.
  uint16_t offset, offset_mask, copy_length;
};

constexpr std::array<Tag, 256> kTags = [] {
  std::array<Tag, 256> tags{};
  for (int byte = 0; byte < 256; ++byte) {
    const int kind = byte & 3, upper = byte >> 2, length = kind == 1 ? 4 + (upper & 7) : 1 + upper;
    Tag& tag = tags[byte];
    tag.length = length > int(kShort) || kind == 3 ? 255 : length;
    tag.size = 1 + (kind ? kind : length);
    tag.offset = kind == 1 ? upper >> 3 << 8 : 0;
    tag.offset_mask = (1 << 8 * (kind % 3)) - 1;
    tag.copy_length = kind ? length : 0;
  }
  return tags;
}();

// Ids are stored as short literals and copies in no order, so nothing branches on which it is.
void CopyShortElements(std::string_view& rest, const char* begin, char*& at, const char* end) {
  if (rest.size() <= kShort + 1 || size_t(end - at) <= kShort) return;
  const char *in = rest.data(), *const in_limit = in + rest.size() - kShort - 1;
  char* out = at;
  while (in < in_limit && out < end - kShort) {
    const uint32_t byte = uint8_t(*in), kind = byte & 3;
    const Tag& tag = kTags[byte];
    const size_t offset = tag.offset + (Load<uint16_t>(in + 1) & tag.offset_mask);
    if (tag.length > kShort || offset < tag.copy_length || offset > size_t(out - begin)) break;
    const uintptr_t is_copy = -uintptr_t{kind != 0};
    const uintptr_t from = (uintptr_t(out - offset) & is_copy) | (uintptr_t(in + 1) & ~is_copy);
    const auto bytes = Load<std::array<char, kShort>>(reinterpret_cast<const char*>(from));
    std::memcpy(out, &bytes, kShort);
    out += tag.length;
    in += tag.size;
  }
  rest.remove_prefix(in - rest.data());
  at = out;
}

}  // namespace

void Unsnappy(std::string_view stored, char* const to, size_t size) {
  Cursor in{stored};
  Require(in.Varint() == size);
  char *out = to, *const end = to + size;
  while (CopyShortElements(in.rest, to, out, end), !in.rest.empty()) {
    const int tag = in.Byte(), kind = tag & 3, upper = tag >> 2;
    if (kind == 0) {  // A literal.
      const std::string_view bytes =
          in.Bytes(1 + (upper < 60 ? upper : in.LittleEndian(upper - 59)));
      Require(in.ok && bytes.size() <= size_t(end - out));
      out += bytes.copy(out, bytes.size());
      continue;
    }
    const size_t length = kind == 1 ? 4 + (upper & 7) : 1 + upper;
    const size_t back = kind == 1 ? (upper >> 3) << 8 | in.Byte() : in.LittleEndian(2 * kind - 2);
    Require(in.ok && back > 0 && back <= size_t(out - to) && length <= size_t(end - out));
    // What overlaps repeats itself, so each turn can copy twice as much.
    for (const char *const from = out - back, *const stop = out + length; out < stop;) {
      const size_t count = std::min(out - from, stop - out);
      out = static_cast<char*>(std::memcpy(out, from, count)) + count;
    }
  }
  Require(in.ok && out == end);
}

}  // namespace tpuinput::parquet
