// Decodes one column chunk of numbers, or of lists of them, so many rows at a time.

#pragma once

#include <cstdint>
#include <vector>

#include "number_batch.h"
#include "page_reader.h"
#include "runs.h"

namespace tpuinput::parquet {

struct ColumnKind {
  size_t item_size;  // 4 or 8.
  bool is_list, is_nullable, has_nullable_items;

  uint8_t full_level() const { return is_nullable + is_list + has_nullable_items; }
};

struct DecodedColumn : rows::NumberColumn {
  int64_t capacity = 0;  // Of the values.
};

// All of it throws Doubt, as for a null in a list. It is of no use afterwards.
class ColumnReader {
 public:
  ColumnReader(const ColumnKind& kind, const Chunk& chunk)
      : kind_(kind),
        chunk_(chunk),
        pages_(chunk, kind.is_list, kind.full_level() > 0),
        next_page_(pages_.After(chunk.start)) {}

  // With no `to`, it passes over the rows. Otherwise `to` has its offsets, and room for some
  // values.
  void Read(Storage& storage, int64_t rows, DecodedColumn* to);
  // Checks that the chunk has no more rows.
  void End(Storage& storage);

  // The bytes of its dictionary and its first data page, which is about what it will hold.
  size_t Measure(Storage& storage);
  size_t held_bytes() const;
  // Frees the dictionary and the page. The next `Read` must fetch them again.
  void Release();

 private:
  bool HasLevelsLeft(Storage& storage);
  void OpenPage(Storage& storage);
  void ReadLists(Storage& storage, int64_t rows, DecodedColumn* to);
  void ReadScalars(Storage& storage, int64_t rows, DecodedColumn* to);
  uint32_t ValuesUpTo(uint32_t stop) const;
  void ReadValues(Storage& storage, size_t count, char* to);

  const ColumnKind kind_;
  const Chunk chunk_;
  PageReader pages_;
  int64_t next_page_, levels_seen_ = 0;
  PageHeader dictionary_header_{}, header_{};
  // How far the page has been read: its levels, its values, and the rows that start in it.
  uint32_t level_ = 0, values_used_ = 0, starts_used_ = 0;

  // What `Release` frees.
  Bytes dictionary_, page_;
  std::vector<uint32_t> starts_;      // The levels at which a list starts.
  std::vector<uint8_t> definitions_;  // Empty if every level has a value.
  std::string_view values_;
  IndexReader indexes_;
};

}  // namespace tpuinput::parquet
