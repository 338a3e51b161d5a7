#include "column_reader.h"

#include <algorithm>

#include "cursor.h"

namespace tpuinput::parquet {
namespace {

constexpr int kPlain = 0, kPlainDictionary = 2, kRleDictionary = 8;
constexpr int64_t kMostValues = 1 << 28;  // Of one column, in one call.

void SetValid(DecodedColumn& column, int64_t rows, int64_t row, bool is_valid) {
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

}  // namespace

void ColumnReader::Read(Storage& storage, int64_t rows, DecodedColumn* to) {
  kind_.is_list ? ReadLists(storage, rows, to) : ReadScalars(storage, rows, to);
  pages_.Trim(true);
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
  return dictionary_.size() + page_.size() + 4 * starts_.capacity() + definitions_.capacity();
}

void ColumnReader::Release() {
  dictionary_ = {}, page_ = {};
  starts_ = std::vector<uint32_t>(), definitions_ = std::vector<uint8_t>();
  pages_.Trim(false);
}

// Goes on to the next page if this one is used up.
bool ColumnReader::HasLevelsLeft(Storage& storage) {
  while (level_ == header_.values) {
    if (next_page_ == chunk_.stop) return false;
    const PageHeader header = pages_.Header(storage, next_page_);
    next_page_ = pages_.After(header.stop);
    if (header.kind == kDictionaryPage) {
      Require(header.start == chunk_.start &&
              header.size == header.values * int64_t(kind_.item_size) &&
              (header.encoding == kPlain || header.encoding == kPlainDictionary));
      dictionary_ = pages_.Body(storage, dictionary_header_ = header);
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
    dictionary_ = {};  // A writer that gives its dictionary up does not go back to it.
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

void ColumnReader::ReadValues(Storage& storage, size_t count, char* to) {
  const size_t size = kind_.item_size, first = values_used_;
  values_used_ += count;
  if (header_.encoding == kPlain) {
    Require(values_used_ * size <= values_.size());
    if (to) values_.copy(to, count * size, first * size);
    return;
  }
  if (to && count && !dictionary_.data()) {
    Require(dictionary_header_.kind == kDictionaryPage);
    dictionary_ = pages_.Body(storage, dictionary_header_);
  }
  const auto read = [&](auto* out) {
    indexes_.Read(reinterpret_cast<decltype(out)>(dictionary_.data()), dictionary_header_.values,
                  count, out);
  };
  size == 4 ? read(reinterpret_cast<uint32_t*>(to)) : read(reinterpret_cast<uint64_t*>(to));
}

void ColumnReader::ReadScalars(Storage& storage, int64_t rows, DecodedColumn* to) {
  for (int64_t row = 0; row < rows;) {
    Require(HasLevelsLeft(storage));
    const uint32_t size = std::min<int64_t>(rows - row, header_.values - level_);
    const uint32_t count = ValuesUpTo(level_ + size);
    char* const out = to ? to->values.data + row * kind_.item_size : nullptr;
    ReadValues(storage, count, out);
    if (to && count < size) {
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
void ColumnReader::ReadLists(Storage& storage, int64_t rows, DecodedColumn* to) {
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
    ReadValues(storage, values, to ? to->values.data + size * item_size : nullptr);
    row += count, size += values, starts_used_ += count, level_ = stop;
  }
  Require(row == rows);
  if (to) offsets[rows] = to->size = size;
}

}  // namespace tpuinput::parquet
