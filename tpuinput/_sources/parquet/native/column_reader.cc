#include "column_reader.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "cursor.h"

namespace tpuinput::parquet {
namespace {

constexpr int kPlain = 0, kPlainDictionary = 2, kRleDictionary = 8;
constexpr int64_t kMostValues = 1 << 28;  // Of one column in one call, and the bytes of its text.

void SetValid(GrowingColumn& column, int64_t rows, int64_t row, bool is_valid) {
  if (!column.validity.data) {
    column.validity = rows::Allocate(rows / 8 + 1);
    std::fill_n(column.validity.data, rows / 8 + 1, -1);
  }
  column.validity.data[row / 8] ^= !is_valid << row % 8;
  column.nulls += !is_valid;
}

// Moves `count` values apart, to the levels that have one.
template <typename T>
void Spread(T* values, size_t count, const uint8_t* levels, size_t size) {
  for (size_t i = size; i-- > 0;) {
    count -= levels[i];
    values[i] = values[count] & -T{levels[i]};
  }
}

template <typename T>
void Narrow(GrowingColumn& column) {
  for (int64_t i = 0; i < column.size; ++i) {
    std::memmove(column.values.data + i * sizeof(T), column.values.data + i * 4, sizeof(T));
  }
}

void CheckSizes(const GrowingColumn& lists, int64_t rows, int64_t size) {
  const int64_t* const offsets = lists.offsets.As<int64_t>();
  int64_t whole = 0;
  for (int64_t row = 0; row < rows; ++row) whole += offsets[row + 1] - offsets[row] == size;
  Require(whole >= rows - lists.nulls);
}

// Each text follows its size. Its place is where it starts times 2^32, plus that size.
std::vector<uint64_t> PlacesOfTexts(std::string_view page) {
  std::vector<uint64_t> places;
  for (uint64_t at = 4, size; at <= page.size(); at += size + 4) {
    size = Load<uint32_t>(page.data() + at - 4);
    Require(size <= page.size() - at);
    places.push_back(at << 32 | size);
  }
  return places;
}

std::string_view BytesOf(const std::vector<uint64_t>& places) {
  return {reinterpret_cast<const char*>(places.data()), 8 * places.size()};
}

// Turns the places into sizes.
void AppendTexts(const char* page, uint64_t* places, size_t count, GrowingColumn& column) {
  constexpr size_t kShort = 32;  // Both sides have slack, and one size is copied with no call.
  size_t end = column.text_size;
  for (size_t i = 0; i < count; ++i) end += uint32_t(places[i]);
  Require(end <= kMostValues);
  if (!column.text.data || end > column.text_capacity) {
    const rows::Allocation more = rows::Allocate(column.text_capacity = end + column.text_size);
    std::copy_n(column.text.data, column.text_size, more.data);
    column.text = more;
  }
  char* to = column.text.data + std::exchange(column.text_size, end);
  for (size_t i = 0; i < count; to += places[i++]) {
    const char* const text = page + (places[i] >> 32);
    places[i] = uint32_t(places[i]);
    places[i] <= kShort ? std::memcpy(to, text, kShort) : std::memcpy(to, text, places[i]);
  }
}

}  // namespace

void ColumnReader::Read(Storage& storage, int64_t rows, GrowingColumn* to) {
  kind_.is_list ? ReadLists(storage, rows, to) : ReadScalars(storage, rows, to);
  pages_.Trim(true);
  if (!to) return;
  if (kind_.list_size >= 0) CheckSizes(*to, rows, kind_.list_size);
  if (kind_.final_size < 4) (kind_.final_size == 1 ? Narrow<uint8_t> : Narrow<uint16_t>)(*to);
  if (!kind_.is_text) return;
  uint64_t* const sizes = to->values.As<uint64_t>();
  std::exclusive_scan(sizes, sizes + to->size, sizes, uint64_t{0});
  sizes[to->size] = to->text_size;
  if (!to->text.data) to->text = rows::Allocate(0);
}

void ColumnReader::End(Storage& storage) {
  Require(!HasLevelsLeft(storage));
  Require(chunk_.gap_start != chunk_.gap_stop || levels_seen_ == chunk_.values);
}

size_t ColumnReader::Measure(Storage& storage) {
  const PageHeader first = pages_.Header(storage, next_page_);
  const int64_t next = pages_.After(first.stop);
  const bool goes_on = first.kind == kDictionaryPage && next < chunk_.stop;
  const size_t bytes = first.size + (goes_on ? pages_.Header(storage, next).size : 0);
  pages_.Trim(false);
  return bytes;
}

size_t ColumnReader::held_bytes() const {
  return dictionary_.size() + page_.size() + 4 * starts_.capacity() + definitions_.capacity() +
         8 * (words_.capacity() + page_words_.capacity());
}

void ColumnReader::Release() {
  dictionary_ = {}, page_ = {};
  starts_ = std::vector<uint32_t>(), definitions_ = std::vector<uint8_t>();
  words_ = std::vector<uint64_t>(), page_words_ = std::vector<uint64_t>();
  pages_.Trim(false);
}

// Goes on to the next page if this one is used up.
bool ColumnReader::HasLevelsLeft(Storage& storage) {
  while (level_ == header_.values) {
    if (next_page_ == chunk_.stop) return false;
    const PageHeader header = pages_.Header(storage, next_page_);
    next_page_ = pages_.After(header.stop);
    if (header.kind == kDictionaryPage) {
      dictionary_header_ = header;
      LoadDictionary(storage);
      continue;
    }
    header_ = header, level_ = values_used_ = starts_used_ = 0, page_ = {};
    Require((levels_seen_ += header.values) <= chunk_.values);
  }
  if (!page_.data()) OpenPage(storage);
  return true;
}

void ColumnReader::OpenPage(Storage& storage) {
  page_ = pages_.Body(storage, header_);
  Cursor in{page_.view()};
  const auto levels = [&](bool has_any, int64_t size_in_version_2) {
    if (header_.kind == kDataPageV2) return in.Bytes(size_in_version_2);
    return in.Bytes(has_any ? in.LittleEndian(4) : 0);
  };
  const uint8_t full = kind_.full_level();
  const std::string_view repetitions = levels(kind_.is_list, header_.repetition_bytes);
  const std::string_view definitions = levels(full > 0, header_.definition_bytes);
  Require(in.ok);
  if (kind_.is_list) starts_ = PlacesOfZeros(repetitions, header_.values);
  if (full) definitions_ = LevelsUnlessAll(definitions, header_.values, full);
  values_ = in.rest;
  if (header_.encoding == kPlain) {
    // A writer that gives its dictionary up does not go back to it.
    dictionary_ = {}, words_ = std::vector<uint64_t>();
    if (kind_.is_text) page_words_ = PlacesOfTexts(values_);
    return;
  }
  Require(header_.encoding == kPlainDictionary || header_.encoding == kRleDictionary);
  indexes_ = IndexReader(values_);
  indexes_.Read<uint32_t>(nullptr, 0, values_used_, nullptr);
}

uint32_t ColumnReader::ValuesUpTo(uint32_t stop) const {
  if (definitions_.empty()) return stop - level_;
  const uint8_t full = kind_.full_level(), *const levels = definitions_.data();
  uint32_t count = 0;
  for (size_t i = level_; i < stop; ++i) count += levels[i] == full;
  return count;
}

void ColumnReader::LoadDictionary(Storage& storage) {
  const PageHeader& header = dictionary_header_;
  Require(header.kind == kDictionaryPage && header.start == chunk_.start &&
          (header.encoding == kPlain || header.encoding == kPlainDictionary) &&
          (kind_.is_text || header.size == header.values * int64_t(kind_.item_size)));
  dictionary_ = pages_.Body(storage, header);
  if (kind_.is_text) words_ = PlacesOfTexts(dictionary_.view());
  Require(!kind_.is_text || words_.size() == size_t(header.values));
}

// Writes the column's values from `first` on. A text's value is its size, until `Read` ends.
void ColumnReader::ReadValues(Storage& storage, size_t count, GrowingColumn* column,
                              int64_t first) {
  const size_t size = kind_.item_size, used = values_used_;
  const bool is_plain = header_.encoding == kPlain;
  char* const to = column && count ? column->values.data + first * size : nullptr;
  values_used_ += count;
  if (is_plain) {
    const std::string_view items = kind_.is_text ? BytesOf(page_words_) : values_;
    Require(values_used_ * size <= items.size());
    if (to) items.copy(to, count * size, used * size);
  } else {
    if (to && !dictionary_.data()) LoadDictionary(storage);
    const char* const entries = kind_.is_text ? BytesOf(words_).data() : dictionary_.data();
    const auto read = [&](auto* out) {
      using Item = std::remove_pointer_t<decltype(out)>;
      indexes_.Read(reinterpret_cast<const Item*>(entries), dictionary_header_.values, count, out);
    };
    size == 4 ? read(reinterpret_cast<uint32_t*>(to)) : read(reinterpret_cast<uint64_t*>(to));
  }
  if (to && kind_.is_text) {
    AppendTexts(is_plain ? values_.data() : dictionary_.data(), reinterpret_cast<uint64_t*>(to),
                count, *column);
  }
}

void ColumnReader::ReadScalars(Storage& storage, int64_t rows, GrowingColumn* to) {
  for (int64_t row = 0; row < rows;) {
    Require(HasLevelsLeft(storage));
    const uint32_t size = std::min<int64_t>(rows - row, header_.values - level_);
    const uint32_t count = ValuesUpTo(level_ + size);
    ReadValues(storage, count, to, row);
    if (to && count < size) {
      char* const out = to->values.data + row * kind_.item_size;
      const uint8_t* const levels = definitions_.data() + level_;
      kind_.item_size == 4 ? Spread(reinterpret_cast<uint32_t*>(out), count, levels, size)
                           : Spread(reinterpret_cast<uint64_t*>(out), count, levels, size);
      for (uint32_t i = 0; i < size; ++i) SetValid(*to, rows, row + i, levels[i]);
    }
    row += size, level_ += size;
  }
  if (to) to->size = rows;
}

// A list may go on in the next page, so the last one ends only where another starts.
void ColumnReader::ReadLists(Storage& storage, int64_t rows, GrowingColumn* to) {
  const size_t item_size = kind_.item_size;
  const uint8_t empty_level = kind_.is_nullable;
  int64_t row = 0, size = 0;
  int64_t* const offsets = to ? to->offsets.As<int64_t>() : nullptr;
  for (bool goes_on = true; goes_on && HasLevelsLeft(storage);) {
    const uint32_t* const starts = starts_.data() + starts_used_;
    const size_t left = starts_.size() - starts_used_, count = std::min<size_t>(rows - row, left);
    Require(row > 0 || (left > 0 && starts[0] == level_));
    goes_on = count == left;
    const uint32_t stop = goes_on ? header_.values : starts[count], values = ValuesUpTo(stop);
    uint32_t empty = 0;
    if (values == stop - level_) {
      const int64_t shift = size - level_;
      for (size_t i = 0; to && i < count; ++i) offsets[row + i] = starts[i] + shift;
    } else {
      for (size_t i = 0; i < count; ++i) {
        const uint8_t level = definitions_[starts[i]];
        if (to) offsets[row + i] = size + (starts[i] - level_) - empty;
        if (to && level < empty_level) SetValid(*to, rows, row + i, false);
        empty += level <= empty_level;
        Require(level > empty_level || (i + 1 < count ? starts[i + 1] : stop) == starts[i] + 1);
      }
    }
    Require(values + empty == stop - level_ && size + values <= kMostValues);
    if (to && size + values > to->capacity) {
      const rows::Allocation more =
          rows::Allocate((to->capacity = 2 * (size + values)) * item_size);
      std::copy_n(to->values.data, size * item_size, more.data);
      to->values = more;
    }
    ReadValues(storage, values, to, size);
    row += count, size += values, starts_used_ += count, level_ = stop;
  }
  Require(row == rows);
  if (to) offsets[rows] = to->size = size;
}

}  // namespace tpuinput::parquet
