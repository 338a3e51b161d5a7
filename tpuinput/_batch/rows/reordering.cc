#include "reordering.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace tpuinput::rows {
namespace {

template <typename T>
bool HasNegative(const char* values, int64_t begin, int64_t end) {
  T signs = 0;
  for (int64_t i = begin; i < end; ++i) signs |= reinterpret_cast<const T*>(values)[i];
  return signs < 0;
}

std::optional<JoinedColumn> JoinColumn(const std::vector<Piece>& pieces, size_t place, bool wide) {
  const TableColumn& first = pieces[0].table->columns[place];
  JoinedColumn joined{{}, {}, first.item, first.width};
  joined.values.reserve(pieces.size());
  for (const auto& [table, start, stop] : pieces) {
    const TableColumn& one = table->columns[place];
    if ((one.item == Item::kFloat32) != (first.item == Item::kFloat32) ||
        !one.weights != !first.weights) {
      return {};
    }
    joined.item = std::max(joined.item, one.item);
    if (one.width != joined.width) joined.width = -1;
    joined.size += one.Start(stop) - one.Start(start);
    joined.values.push_back({one.values, SizeOf(one.item), one.offsets, one.width});
    if (one.weights) {
      joined.weights.push_back(
          {reinterpret_cast<const char*>(one.weights), 4, one.offsets, one.width});
    }
  }
  for (size_t p = 0; joined.item == Item::kUint64 && p < pieces.size(); ++p) {
    const TableColumn& one = pieces[p].table->columns[place];
    const auto has_negative =
        one.item == Item::kInt32 ? HasNegative<int32_t> : HasNegative<int64_t>;
    if (one.item != Item::kUint64 &&
        has_negative(one.values, one.Start(pieces[p].start), one.Start(pieces[p].stop))) {
      return {};
    }
  }
  if (wide && joined.item == Item::kInt32) joined.item = Item::kInt64;
  return joined;
}

// A column's memory, before it is filled.
struct NewColumn {
  TableColumn column;
  char *values = nullptr, *weights = nullptr;
  int64_t* offsets = nullptr;

  NewColumn(const JoinedColumn& form, int64_t rows, Arena& arena) {
    column.item = form.item, column.width = form.width, column.is_writable = true;
    if (form.width >= 0) return;
    const Allocation cuts = arena.Take(8 * (rows + 1));
    column.offsets = offsets = cuts.As<int64_t>(), column.offsets_owner = cuts.owner;
  }

  void AddValues(const JoinedColumn& form, int64_t size, Arena& arena) {
    const Allocation items = arena.Take(size * SizeOf(form.item));
    column.size = size, column.values = values = items.data, column.values_owner = items.owner;
    if (form.weights.empty()) return;
    const Allocation gains = arena.Take(4 * size);
    column.weights = gains.As<float>(), weights = gains.data, column.weights_owner = gains.owner;
  }
};

size_t BytesOf(const JoinedColumn& column, int64_t rows, int64_t size) {
  return WithSlack(size * SizeOf(column.item)) + WithSlack(4 * size * !column.weights.empty()) +
         WithSlack(8 * (rows + 1) * (column.width < 0));
}

// Returns where the next piece goes.
char* Append(const Part& part, int64_t begin, int64_t count, int64_t item_size, char* to) {
  if (count) CopyRow(part.values + begin * part.item_size, part.item_size, count, item_size, to);
  return to + count * item_size;
}

template <typename T>
void Permute(const char* from, const std::vector<uint32_t>& order, char* to) {
  const T* __restrict const items = reinterpret_cast<const T*>(from);
  T* __restrict out = reinterpret_cast<T*>(to);
#pragma GCC unroll 8
  for (const uint32_t place : order) *out++ = items[place];
}

}  // namespace

std::optional<std::vector<JoinedColumn>> JoinColumns(const std::vector<Piece>& pieces, bool wide) {
  std::vector<JoinedColumn> columns;
  for (size_t place = 0; place < pieces[0].table->columns.size(); ++place) {
    auto joined = JoinColumn(pieces, place, wide);
    if (!joined) return {};
    columns.push_back(std::move(*joined));
  }
  return columns;
}

Table Concatenate(const std::vector<Piece>& pieces, const std::vector<JoinedColumn>& columns,
                  bool wide) {
  Table table;
  for (const Piece& piece : pieces) table.rows += piece.stop - piece.start;
  size_t bytes = 0;
  for (const JoinedColumn& form : columns) bytes += BytesOf(form, table.rows, form.size);
  Arena arena(wide ? 0 : bytes);
  for (const JoinedColumn& form : columns) {
    NewColumn made(form, table.rows, arena);
    made.AddValues(form, form.size, arena);
    int64_t size = 0;
    for (size_t p = 0; p < pieces.size(); ++p) {
      const auto& [from, start, stop] = pieces[p];
      const TableColumn& one = from->columns[table.columns.size()];
      const int64_t begin = one.Start(start), count = one.Start(stop) - begin;
      made.values = Append(form.values[p], begin, count, SizeOf(form.item), made.values);
      if (made.weights) made.weights = Append(form.weights[p], begin, count, 4, made.weights);
      for (int64_t row = start; made.offsets && row < stop; ++row) {
        *made.offsets++ = one.Start(row) - begin + size;
      }
      size += count;
    }
    if (made.offsets) *made.offsets = size;
    table.columns.push_back(made.column);
  }
  return table;
}

void Mix(const std::vector<std::pair<uint32_t, uint32_t>>& rounds, int bits, int64_t rows,
         int64_t* order) {
  constexpr uint32_t kRun = 256;
  const uint64_t size = uint64_t{1} << bits;
  const uint32_t mask = size - 1;
  int64_t count = 0;
  for (uint64_t first = 0; first < size; first += kRun) {
    uint32_t numbers[kRun];
    std::iota(numbers, numbers + kRun, uint32_t(first));
    for (const auto& [factor, key] : rounds) {
      for (uint32_t& number : numbers) {
        number = (number * factor + key) & mask;
        number ^= number >> bits / 2;
      }
    }
    for (const uint32_t number : numbers) {
      if (count == rows) return;
      order[count] = number, count += number < rows;
    }
  }
}

Reordering::Reordering(const std::vector<Piece>& pieces, std::vector<JoinedColumn> columns,
                       const int64_t* order, int64_t size, bool wide)
    : columns_(std::move(columns)), wide_(wide), picks_(size), ordered_(columns_.size()) {
  for (const Piece& piece : pieces) {
    ranges_.push_back({piece.start, piece.stop});
    rows_ += piece.stop - piece.start;
  }
  if (rows_ > UINT32_MAX) throw std::out_of_range("There are too many rows.");
  // For each row of the window its piece, and what turns its place into a pick.
  const Allocation scratch = Allocate(8 * rows_);
  uint32_t* const piece_of = scratch.As<uint32_t>();
  std::vector<int64_t> shifts;
  for (int64_t p = 0, first = 0; p < int64_t(pieces.size()); ++p) {
    shifts.push_back((p << 32) + pieces[p].start - first);
    first = std::fill_n(piece_of + first, pieces[p].stop - pieces[p].start, p) - piece_of;
  }
  const std::vector<uint32_t> places(order, order + size);
  for (int64_t i = 0; i < size; ++i) {
    if (places[i] >= rows_ || places[i] != order[i]) throw std::out_of_range("No such row.");
    picks_[i] = places[i] + shifts[piece_of[places[i]]];
  }

  Arena arena(BytesFor(true, size));
  for (size_t c = 0; c < columns_.size(); ++c) {
    const JoinedColumn& form = columns_[c];
    copies_ |= !HasShortRows(form);
    if (!HasShortRows(form)) continue;
    if (form.width != 1 || !form.weights.empty() || 2 * size < rows_) {
      ordered_[c] = Gathered(form, 0, size, arena);
      continue;
    }
    // One copy in order brings the items into the cache, and a pick is then one number.
    const int64_t item_size = SizeOf(form.item);
    char* end = scratch.data;
    for (size_t p = 0; p < pieces.size(); ++p) {
      end =
          Append(form.values[p], pieces[p].start, pieces[p].stop - pieces[p].start, item_size, end);
    }
    NewColumn made(form, size, arena);
    made.AddValues(form, size, arena);
    (item_size == 4 ? Permute<uint32_t> : Permute<uint64_t>)(scratch.data, places, made.values);
    ordered_[c] = made.column;
  }
}

Table Reordering::Take(int64_t start, int64_t stop) const {
  Table table{{}, stop - start};
  table.columns.reserve(columns_.size());
  Arena arena(BytesFor(false, stop - start));
  for (size_t c = 0; c < columns_.size(); ++c) {
    table.columns.push_back(HasShortRows(columns_[c]) ? ordered_[c].View(start, stop)
                                                      : Gathered(columns_[c], start, stop, arena));
  }
  return table;
}

bool Reordering::HasShortRows(const JoinedColumn& column) const {
  return column.size * SizeOf(column.item) <= rows_ * int64_t{kLine};
}

size_t Reordering::BytesFor(bool short_rows, int64_t count) const {
  size_t bytes = 0;
  for (const JoinedColumn& column : columns_) {
    if (wide_ || HasShortRows(column) != short_rows) continue;
    const double mean = 1.05 * column.size / std::max<int64_t>(rows_, 1);
    bytes += BytesOf(column, count, column.width < 0 ? mean * count : column.width * count);
  }
  return bytes;
}

TableColumn Reordering::Gathered(const JoinedColumn& form, int64_t start, int64_t stop,
                                 Arena& arena) const {
  const Picks picks{picks_.data() + start, stop - start, ranges_.data()};
  NewColumn made(form, picks.size, arena);
  if (form.width >= 0) {
    made.AddValues(form, picks.size * form.width, arena);
    CopyUniform(form.values, picks, SizeOf(form.item), made.values);
    if (made.weights) CopyUniform(form.weights, picks, 4, made.weights);
    return made.column;
  }
  const Allocation scratch = Allocate(8 * picks.size);
  int64_t* const starts = scratch.As<int64_t>();
  Measure(form.values, picks, made.offsets, starts);
  made.AddValues(form, made.offsets[picks.size], arena);
  CopyRagged(form.values, picks, made.offsets, starts, SizeOf(form.item), made.values);
  if (made.weights) CopyRagged(form.weights, picks, made.offsets, starts, 4, made.weights);
  return made.column;
}

}  // namespace tpuinput::rows
