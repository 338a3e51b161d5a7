// Decodes one column chunk of numbers or text, or of lists of either, so many rows at a time.

#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "decoded_batch.h"
#include "page_reader.h"
#include "runs.h"

namespace tpuinput::parquet {

struct ColumnKind {
  ColumnKind(const rows::DecodedField& field, bool is_nullable, bool has_nullable_items,
             int64_t list_size)
      : final_size(field.item_size()),
        item_size(std::max<size_t>(final_size, 4)),
        list_size(list_size),
        is_text(field.is_text()),
        is_list(!field.list_format.empty()),
        is_nullable(is_nullable),
        has_nullable_items(is_list && has_nullable_items) {}

  size_t final_size, item_size;  // Narrow integers are stored in 4 bytes.
  int64_t list_size;             // That all lists must have, or -1.
  bool is_text, is_list, is_nullable, has_nullable_items;

  uint8_t full_level() const { return is_nullable + is_list + has_nullable_items; }
};

struct GrowingColumn : rows::DecodedColumn {
  int64_t capacity = 0;  // Of the values.
  size_t text_size = 0, text_capacity = 0;
};

// All of it throws Doubt, as for a null in a list. It is of no use afterwards.
class ColumnReader {
 public:
  ColumnReader(const ColumnKind& kind, const Chunk& chunk)
      : kind_(kind),
        chunk_(chunk),
        pages_(chunk, kind.is_list, kind.full_level() > 0),
        next_page_(pages_.After(chunk.start)) {}

  // With no `to`, it skips the rows. Otherwise `to` has its offsets, and room for some
  // values.
  void Read(Storage& storage, int64_t rows, GrowingColumn* to);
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
  void ReadLists(Storage& storage, int64_t rows, GrowingColumn* to);
  void ReadScalars(Storage& storage, int64_t rows, GrowingColumn* to);
  uint32_t ValuesUpTo(uint32_t stop) const;
  void ReadValues(Storage& storage, size_t count, GrowingColumn* column, int64_t first);
  void LoadDictionary(Storage& storage);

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
  std::vector<uint64_t> words_,
      page_words_;  // Where each text lies, in the dictionary and the page.
  std::string_view values_;
  IndexReader indexes_;
};

}  // namespace tpuinput::parquet
