#include "pages.h"

#include <algorithm>
#include <array>

#include "cursor.h"

namespace tpuinput::parquet {
namespace {

// Parquet uses no sets or maps.
enum ThriftType { kTrue = 1, kFalse, kI8, kI16, kI32, kI64, kDouble, kBinary, kList, kStruct = 12 };
constexpr int kMostDepth = 16;

struct ThriftReader {
  Cursor in;
  const std::vector<uint64_t>& paths;
  std::vector<std::vector<int64_t>>& values;

  void Note(uint64_t path, int64_t value) {
    const size_t place = std::find(paths.begin(), paths.end(), path) - paths.begin();
    if (place < paths.size()) values[place].push_back(value);
  }

  void Read(int type, uint64_t path, int depth) {
    in.ok &= depth < kMostDepth;
    if (type == kTrue || type == kFalse || type == kI8 || type == kDouble) {
      in.Bytes(type == kDouble ? 8 : 1);
    } else if (type == kI16 || type == kI32 || type == kI64) {
      Note(path, in.Zigzag());
    } else if (type == kBinary) {
      in.Bytes(in.Varint());
    } else if (type == kList) {
      const uint8_t head = in.Byte();
      uint64_t size = head >> 4 == 15 ? in.Varint() : head >> 4;
      while (in.ok && size--) Read(head & 15, path, depth + 1);
    } else if (type == kStruct) {
      uint64_t id = 0;
      for (uint8_t head = in.Byte(); in.ok && head; head = in.Byte()) {
        id = head >> 4 ? id + (head >> 4) : in.Zigzag();
        const uint64_t inner = path << 8 | std::min<uint64_t>(id, 255);
        if ((head & 15) == kTrue || (head & 15) == kFalse) {  // The type is the value.
          Note(inner, (head & 15) == kTrue);
        } else {
          Read(head & 15, inner, depth + 1);
        }
      }
    } else {
      in.ok = false;
    }
  }
};

constexpr std::array<uint8_t, 256> kOnesOfByte = [] {
  std::array<uint8_t, 256> ones{};
  for (int byte = 1; byte < 256; ++byte) ones[byte] = ones[byte / 2] + byte % 2;
  return ones;
}();

// `bytes` holds at least `count` levels, the lowest bits first.
int64_t CountPackedZeros(std::string_view bytes, int width, int64_t count) {
  const auto byte = [&](size_t at) -> uint8_t { return at < bytes.size() ? bytes[at] : 0; };
  int64_t zeros = 0, level = 0;
  for (; width == 1 && level + 8 <= count; level += 8) zeros += 8 - kOnesOfByte[byte(level / 8)];
  for (; level < count; ++level) {
    const int64_t bit = level * width;
    zeros += ((byte(bit / 8) | byte(bit / 8 + 1) << 8) >> bit % 8 & ((1 << width) - 1)) == 0;
  }
  return zeros;
}

}  // namespace

void FindIntegers(std::string_view data, const std::vector<uint64_t>& paths,
                  ThriftIntegers& found) {
  found.values.resize(paths.size());
  for (auto& values : found.values) values.clear();
  ThriftReader reader{{data}, paths, found.values};
  reader.Read(kStruct, 0, 0);
  found.size = reader.in.ok ? static_cast<int64_t>(data.size() - reader.in.rest.size()) : -1;
}

std::string SnappyHead(std::string_view data, size_t size) {
  Cursor in{data};
  std::string head;
  in.Varint();  // The size of the whole.
  while (in.ok && head.size() < size) {
    const int tag = in.Byte(), kind = tag & 3, upper = tag >> 2;
    const uint64_t room = size - head.size();
    if (kind == 0) {  // A literal.
      const uint64_t length = 1 + (upper < 60 ? upper : in.LittleEndian(upper - 59));
      head += in.Bytes(std::min(length, room));
      continue;
    }
    const uint64_t length = kind == 1 ? 4 + (upper & 7) : 1 + upper;
    const uint64_t back = kind == 1 ? (upper >> 3) << 8 | in.Byte() : in.LittleEndian(2 * kind - 2);
    if (!in.ok || !back || back > head.size()) break;
    const size_t start = head.size(), stop = start + std::min(length, room);
    head.resize(stop);
    for (size_t at = start; at < stop; ++at) head[at] = head[at - back];  // They may overlap.
  }
  return head;
}

int64_t CountZeroLevels(std::string_view levels, int width, int64_t count) {
  Cursor in{levels};
  int64_t zeros = 0;
  while (in.ok && count > 0) {
    const uint64_t head = in.Varint();
    const bool is_packed = head & 1;
    const int64_t length = static_cast<uint32_t>(head >> 1);
    const int64_t run = std::min(is_packed ? 8 * length : length, count);
    if (is_packed) {
      const std::string_view bytes = in.Bytes((run * width + 7) / 8);
      if (in.ok) zeros += CountPackedZeros(bytes, width, run);
    } else if (in.Byte() == 0) {
      zeros += run;
    }
    count -= run;
  }
  return in.ok ? zeros : -1;
}

}  // namespace tpuinput::parquet
