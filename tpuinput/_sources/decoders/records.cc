#include "records.h"

#include <array>
#include <cstring>

#ifdef __x86_64__
#include <nmmintrin.h>
#endif

namespace tpuinput::cells {
namespace {

constexpr size_t kHeader = 12, kFooter = 4;

template <typename T>
T Load(const char* bytes) {  // TFRecord is little-endian, as all our CPUs are.
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

constexpr std::array<uint32_t, 256> kCrcOfByte = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
    table[byte] = crc;
  }
  return table;
}();

#ifdef __x86_64__
// Takes the whole words from the front of `data`.
__attribute__((target("sse4.2"))) uint32_t CrcOfWords(uint64_t crc, std::string_view& data) {
  for (; data.size() >= 8; data.remove_prefix(8)) {
    crc = _mm_crc32_u64(crc, Load<uint64_t>(data.data()));
  }
  return static_cast<uint32_t>(crc);
}

// The instruction takes three cycles, and another can start in each. So three chunks, of whole
// words, take the time of one.
__attribute__((target("sse4.2"))) std::array<uint32_t, 3> CrcOfThree(const char* data,
                                                                     size_t size) {
  uint64_t a = ~uint32_t{0}, b = a, c = a;
  for (size_t at = 0; at < size; at += 8) {
    a = _mm_crc32_u64(a, Load<uint64_t>(data + at));
    b = _mm_crc32_u64(b, Load<uint64_t>(data + size + at));
    c = _mm_crc32_u64(c, Load<uint64_t>(data + 2 * size + at));
  }
  return {~static_cast<uint32_t>(a), ~static_cast<uint32_t>(b), ~static_cast<uint32_t>(c)};
}
#endif

// A CRC-32C as TFRecord stores it.
uint32_t Masked(uint32_t crc) { return (crc >> 15 | crc << 17) + 0xa282ead8; }

uint32_t Checksum(std::string_view data) { return Masked(Crc32c(data, 0)); }

}  // namespace

uint32_t Crc32c(std::string_view data, uint32_t before) {
  uint32_t crc = ~before;
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) crc = CrcOfWords(crc, data);
#endif
  for (char byte : data) crc = crc >> 8 ^ kCrcOfByte[(crc ^ static_cast<uint8_t>(byte)) & 0xff];
  return ~crc;
}

Records FindRecords(std::string_view data, uint64_t max_bytes) {
  Records records;
  for (size_t at = 0; at + kHeader <= data.size();) {
    records.size = Load<uint64_t>(data.data() + at);
    if (Load<uint32_t>(data.data() + at + 8) != Checksum(data.substr(at, 8))) {
      records.fault = RecordFault::kChecksum;
    } else if (records.size > max_bytes) {
      records.fault = RecordFault::kTooLong;
    }
    at += kHeader + records.size + kFooter;
    if (records.fault != RecordFault::kNone || at > data.size()) break;
    records.offsets.push_back(static_cast<int64_t>(at));
  }
  return records;
}

Messages OpenRecords(const Column& records) {
  Messages messages;
  messages.data.reserve(records.offsets[records.num_cells] - records.offsets[0]);
  for (int64_t i = 0; i < records.num_cells; ++i) {
    const size_t start = records.offsets[i], size = records.offsets[i + 1] - start;
    if (size < kHeader + kFooter) break;
    const auto message = records.data.substr(start + kHeader, size - kHeader - kFooter);
    if (Load<uint32_t>(message.data() + message.size()) != Checksum(message)) break;
    messages.data.insert(messages.data.end(), message.begin(), message.end());
    messages.offsets.push_back(static_cast<int64_t>(messages.data.size()));
  }
  return messages;
}

std::vector<uint32_t> ChunkChecksums(std::string_view data, size_t chunk_bytes) {
  std::vector<uint32_t> checksums;
#ifdef __x86_64__
  if (chunk_bytes % 8 == 0 && __builtin_cpu_supports("sse4.2")) {
    for (; data.size() / 3 >= chunk_bytes; data.remove_prefix(3 * chunk_bytes)) {
      for (uint32_t crc : CrcOfThree(data.data(), chunk_bytes)) checksums.push_back(Masked(crc));
    }
  }
#endif
  for (size_t at = 0; at < data.size(); at += chunk_bytes) {
    checksums.push_back(Checksum(data.substr(at, chunk_bytes)));
  }
  return checksums;
}

void AppendRecord(std::vector<char>& file, std::string_view message) {
  const uint64_t size = message.size();
  for (const auto part : {std::string_view(reinterpret_cast<const char*>(&size), 8), message}) {
    const uint32_t checksum = Checksum(part);
    const char* bytes = reinterpret_cast<const char*>(&checksum);
    file.insert(file.end(), part.begin(), part.end());
    file.insert(file.end(), bytes, bytes + kFooter);
  }
}

}  // namespace tpuinput::cells
