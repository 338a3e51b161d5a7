// The pages of one column chunk: their headers, checksums and compression. All of it throws Doubt.

#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace tpuinput::parquet {

// Where a file's bytes come from. Several threads may call it at once.
class Storage {
 public:
  virtual ~Storage() = default;
  virtual void Read(int64_t at, size_t size, char* to) = 0;
  // For any codec but Snappy, by its number in the format.
  virtual void Decompress(int codec, std::string_view stored, char* to, size_t size) = 0;

  size_t read_ahead = 0;  // The bytes to add to each read, which spare the next.
};

// Memory that is not cleared, with kSlack bytes after it.
class Bytes {
 public:
  Bytes() = default;
  explicit Bytes(size_t size);

  char* data() const { return data_.get(); }
  size_t size() const { return data_ ? size_ : 0; }
  std::string_view view() const { return {data(), size()}; }

 private:
  std::unique_ptr<char[]> data_;
  size_t size_ = 0;
};

// Places in the file. The pages from `gap_start` up to `gap_stop` are left out.
struct Chunk {
  int64_t start, gap_start, gap_stop, stop;
  int64_t codec;
  int64_t values;     // In all its pages.
  int64_t first_row;  // Of its first data page that is not left out.
};

enum PageKind { kDataPage = 0, kDictionaryPage = 2, kDataPageV2 = 3 };

struct PageHeader {
  int64_t kind, start, body, stop, size;  // `size` is decompressed.
  int64_t values, encoding;
  int64_t repetition_bytes = 0, definition_bytes = 0;  // In version 2.
  bool is_compressed = true, has_checksum = false;
  uint32_t checksum = 0;
};

class PageReader {
 public:
  PageReader(const Chunk& chunk, bool has_repetitions, bool has_definitions)
      : chunk_(chunk), has_repetitions_(has_repetitions), has_definitions_(has_definitions) {}

  // Returns where the next page starts, given where one ends.
  int64_t After(int64_t stop) const { return stop == chunk_.gap_start ? chunk_.gap_stop : stop; }
  PageHeader Header(Storage& storage, int64_t at);
  Bytes Body(Storage& storage, const PageHeader& header);
  // Keeps only the bytes that were read ahead, or none.
  void Trim(bool keep_ahead);

 private:
  std::string_view Stored(Storage& storage, int64_t at, size_t size);

  const Chunk chunk_;
  const bool has_repetitions_, has_definitions_;
  Bytes held_;
  int64_t held_at_ = 0, used_to_ = 0;
};

}  // namespace tpuinput::parquet
