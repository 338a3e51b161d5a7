#include "page_reader.h"

#include <algorithm>
#include <array>

#include "cursor.h"
#include "pages.h"
#include "runs.h"
#include "snappy.h"

namespace tpuinput::parquet {
namespace {

constexpr int64_t kUsualHeaderBytes = 256, kMostHeaderBytes = 1 << 15;  // Statistics make it long.
constexpr int64_t kMostPageBytes = 1 << 30, kMostPageValues = 1 << 27;
constexpr int kUncompressed = 0, kSnappy = 1, kRle = 3;

// Entry [k][b] is the CRC-32 of byte b with k zeros after it.
constexpr auto kCrcs = [] {
  std::array<std::array<uint32_t, 256>, 16> table{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& row : table) {
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
      row[byte] = crc;
    }
  }
  return table;
}();

uint32_t Crc32(std::string_view data) {
  uint32_t crc = ~0u;
  for (; data.size() >= 16; data.remove_prefix(16)) {
    const uint64_t words[] = {Load<uint64_t>(data.data()) ^ crc, Load<uint64_t>(data.data() + 8)};
    crc = 0;
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) crc ^= kCrcs[15 - i][uint8_t(words[i / 8] >> i % 8 * 8)];
  }
  for (const uint8_t byte : data) crc = crc >> 8 ^ kCrcs[0][uint8_t(crc ^ byte)];
  return ~crc;
}

}  // namespace

Bytes::Bytes(size_t size) : data_(new char[size + kSlack]), size_(size) {
  std::fill_n(data() + size, kSlack, 0);
}

std::string_view PageReader::Stored(Storage& storage, int64_t at, size_t size) {
  const int64_t limit = at < chunk_.gap_start ? chunk_.gap_start : chunk_.stop;
  const int64_t end = std::min<int64_t>(at + size, limit), held_to = held_at_ + held_.size();
  if (at < held_at_ || end > held_to) {
    Bytes more(std::min<int64_t>(end + storage.read_ahead, limit) - at);
    const size_t kept = at >= held_at_ && at < held_to ? held_to - at : 0;
    if (kept) std::copy_n(held_.data() + (at - held_at_), kept, more.data());
    storage.Read(at + kept, more.size() - kept, more.data() + kept);
    held_ = std::move(more), held_at_ = at;
  }
  return held_.view().substr(at - held_at_, end - at);
}

void PageReader::Trim(bool keep_ahead) {
  const int64_t used = used_to_ - held_at_, size = held_.size();
  const bool keeps = keep_ahead && used >= 0 && used < size;
  if (keeps && 2 * used <= size) return;
  Bytes rest = keeps ? Bytes(size - used) : Bytes();
  if (keeps) held_.view().copy(rest.data(), rest.size(), used);
  held_ = std::move(rest), held_at_ = used_to_;
}

PageHeader PageReader::Header(Storage& storage, int64_t at) {
  // The fields of PageHeader in parquet.thrift.
  static const std::vector<uint64_t> kPaths = {
      1, 2, 3, 4, 0x501, 0x502, 0x503, 0x504, 0x701, 0x702, 0x801, 0x804, 0x805, 0x806, 0x807};
  thread_local ThriftIntegers found;
  FindIntegers(Stored(storage, at, kUsualHeaderBytes), kPaths, found);
  if (found.size < 0) FindIntegers(Stored(storage, at, kMostHeaderBytes), kPaths, found);
  const auto all = [&](uint64_t path) -> const std::vector<int64_t>& {
    return found.values[std::find(kPaths.begin(), kPaths.end(), path) - kPaths.begin()];
  };
  const auto field = [&](uint64_t path, int64_t most = kMostPageBytes) {
    Require(all(path).size() == 1 && all(path)[0] >= 0 && all(path)[0] <= most);
    return all(path)[0];
  };
  Require(found.size > 0);
  PageHeader header{field(1), at, at + found.size, at + found.size + field(3), field(2), 0, 0};
  Require(header.stop <= (at < chunk_.gap_start ? chunk_.gap_start : chunk_.stop));
  if ((header.has_checksum = !all(4).empty())) header.checksum = all(4)[0];
  if (header.kind == kDataPage) {
    header.values = field(0x501, kMostPageValues), header.encoding = field(0x502);
    Require((!has_definitions_ || field(0x503) == kRle) &&
            (!has_repetitions_ || field(0x504) == kRle));
  } else if (header.kind == kDictionaryPage) {
    header.values = field(0x701), header.encoding = field(0x702);
  } else {
    Require(header.kind == kDataPageV2);
    header.values = field(0x801, kMostPageValues), header.encoding = field(0x804);
    header.definition_bytes = field(0x805), header.repetition_bytes = field(0x806);
    header.is_compressed = all(0x807).empty() || field(0x807);
  }
  used_to_ = at;
  return header;
}

Bytes PageReader::Body(Storage& storage, const PageHeader& header) {
  std::string_view stored = Stored(storage, header.body, header.stop - header.body);
  used_to_ = header.stop;
  Require(!header.has_checksum || Crc32(stored) == header.checksum);
  const bool is_plain = chunk_.codec == kUncompressed || !header.is_compressed;
  const size_t plain = is_plain ? stored.size() : header.repetition_bytes + header.definition_bytes;
  Require(plain <= stored.size() &&
          (is_plain ? plain == size_t(header.size) : plain <= size_t(header.size)));
  Bytes body(header.size);
  stored.remove_prefix(stored.copy(body.data(), plain));
  if (body.size() == plain) return body;
  if (chunk_.codec == kSnappy) {
    Unsnappy(stored, body.data() + plain, body.size() - plain);
  } else {
    storage.Decompress(chunk_.codec, stored, body.data() + plain, body.size() - plain);
  }
  return body;
}

}  // namespace tpuinput::parquet
