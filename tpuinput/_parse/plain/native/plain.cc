#include "plain.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <type_traits>

namespace tpuinput::plain {
namespace {

using namespace rows;

struct GiveUp {};

void Require(bool holds) {
  if (!holds) throw GiveUp();
}

struct Bits {
  const uint8_t* bytes;
  int64_t first;

  bool operator[](int64_t i) const { return bytes[(first + i) >> 3] >> ((first + i) & 7) & 1; }
  Bits operator+(int64_t count) const { return {bytes, first + count}; }
};

// Its bytes are null if the array has no nulls.
Bits ValidityOf(const ArrowArray& array) {
  return {array.null_count ? static_cast<const uint8_t*>(array.buffers[0]) : nullptr, array.offset};
}

// The metadata is a count, and then each key and value after its size.
bool IsExtension(const char* metadata) {
  const auto number = [&] {
    int32_t value;
    std::memcpy(&value, metadata, sizeof value);
    metadata += sizeof value;
    return value;
  };
  for (int32_t texts = metadata ? 2 * number() : 0; texts > 0; --texts) {
    const int32_t size = number();
    if (std::string_view(metadata, size) == "ARROW:extension:name") return true;
    metadata += size;
  }
  return false;
}

std::string_view FormatOf(const ArrowSchema& schema) {
  Require(!schema.dictionary && !IsExtension(schema.metadata));
  return schema.format;
}

template <typename T>
const T* Buffer(const ArrowArray& array) {
  Require(array.buffers[1] && reinterpret_cast<uintptr_t>(array.buffers[1]) % alignof(T) == 0);
  return static_cast<const T*>(array.buffers[1]) + array.offset;
}

// Calls `visit` with what indexes the array's numbers.
template <typename Visit>
void WithNumbers(const ArrowSchema& schema, const ArrowArray& array, Visit visit) {
  const std::string_view format = FormatOf(schema);
  Require(format.size() == 1);
  // clang-format off
  switch (format[0]) {
    case 'b': return visit(Bits{Buffer<uint8_t>(array) - array.offset, array.offset});
    case 'c': return visit(Buffer<int8_t>(array));
    case 'C': return visit(Buffer<uint8_t>(array));
    case 's': return visit(Buffer<int16_t>(array));
    case 'S': return visit(Buffer<uint16_t>(array));
    case 'i': return visit(Buffer<int32_t>(array));
    case 'I': return visit(Buffer<uint32_t>(array));
    case 'l': return visit(Buffer<int64_t>(array));
    case 'L': return visit(Buffer<uint64_t>(array));
    case 'f': return visit(Buffer<float>(array));
    case 'g': return visit(Buffer<double>(array));
    default: throw GiveUp();
  }
  // clang-format on
}

// A column as its items, and the rows that they are cut into.
struct Cells {
  const ArrowSchema* schema;
  const ArrowArray* items;
  int64_t first, size;  // Among the items.
  int64_t width;        // -1 if there are offsets, which count from `first`.
  int64_t longest;
  Allocation offsets;
  Bits valid;  // Of a column that is no list.
};

template <typename Offset>
void Cut(const ArrowArray& lists, Cells& cells) {
  const Offset* const cuts = Buffer<Offset>(lists);
  const int64_t rows = lists.length;
  using Length = std::make_unsigned_t<Offset>;  // One that is negative is then the longest.
  Length longest = 0;
  for (int64_t row = 0; row < rows; ++row) {
    longest = std::max<Length>(longest, Length(cuts[row + 1]) - Length(cuts[row]));
  }
  Require(cuts[0] >= 0 && longest < 1 << 30 && cuts[rows] >= cuts[0]);
  cells.first = cuts[0], cells.size = cuts[rows] - cuts[0], cells.longest = longest;
  const Bits valid = ValidityOf(lists);
  for (int64_t row = 0; valid.bytes && row < rows; ++row) {
    Require(valid[row] | (cuts[row + 1] == cuts[row]));
  }
  cells.width = longest > 0 && cells.size == cells.longest * rows ? cells.longest : -1;
  if (cells.width >= 0) return;
  cells.offsets = Allocate(8 * (rows + 1));
  std::transform(cuts, cuts + rows + 1, cells.offsets.As<int64_t>(),
                 [first = cells.first](Offset cut) { return cut - first; });
}

Cells CellsOf(const ArrowSchema& schema, const ArrowArray& array, int64_t rows) {
  const std::string_view format = FormatOf(schema);
  const bool is_fixed = format.substr(0, 3) == "+w:";
  Require(array.length == rows &&
          (format[0] != '+' || is_fixed || format == "+l" || format == "+L"));
  if (format[0] != '+') {
    Require(array.n_buffers == 2);
    return {&schema, &array, 0, rows, 1, 1, {}, ValidityOf(array)};
  }
  Cells cells{schema.children[0], array.children[0], 0, 0, 0, 0, {}, {}};
  if (is_fixed) {
    cells.width = cells.longest = std::atoll(schema.format + 3);
    cells.first = array.offset * cells.width, cells.size = rows * cells.width;
    Require(cells.width > 0 && !array.null_count);
  } else {
    format == "+l" ? Cut<int32_t>(array, cells) : Cut<int64_t>(array, cells);
  }
  Require(!cells.items->null_count && cells.first + cells.size <= cells.items->length);
  return cells;
}

// Copies the ids, and leaves out any nulls.
template <typename To, typename Items>
void CopyIds(Items items, const Cells& cells, TableColumn& column) {
  const Allocation values = Allocate(cells.size * sizeof(To));
  To* const to = values.As<To>();
  column.values = values.data, column.values_owner = values.owner;
  if (!cells.valid.bytes) {
    for (int64_t i = 0; i < cells.size; ++i) to[i] = items[i];
    return;
  }
  const Allocation offsets = Allocate(8 * (cells.size + 1));
  int64_t* const cuts = offsets.As<int64_t>();
  int64_t size = cuts[0] = 0;
  for (int64_t row = 0; row < cells.size; ++row) {
    to[size] = items[row];
    cuts[row + 1] = size += cells.valid[row];
  }
  column.size = size, column.width = -1;
  column.offsets = cuts, column.offsets_owner = offsets.owner;
}

template <typename T>
bool AreAllowed(const TableColumn& column, uint64_t limit, std::optional<int64_t> padding) {
  using Unsigned = std::make_unsigned_t<T>;
  const T* const ids = reinterpret_cast<const T*>(column.values);
  const T other = padding && *padding == T(*padding) ? *padding : 0;
  const Unsigned end = limit;
  uint32_t outside = 0;
  for (int64_t i = 0; i < column.size; ++i)
    outside |= (Unsigned(ids[i]) >= end) & (ids[i] != other);
  return !outside;
}

TableColumn IdsOf(const IdRule& rule, const Cells& cells, const Owner& owner) {
  Require(cells.longest <= rule.max_length);
  TableColumn column;
  column.width = cells.width, column.size = cells.size;
  column.offsets = cells.offsets.As<int64_t>(), column.offsets_owner = cells.offsets.owner;
  WithNumbers(*cells.schema, *cells.items, [&](auto all) {
    const auto items = all + cells.first;
    using From = std::decay_t<decltype(items[0])>;
    using To = std::conditional_t<std::is_same_v<From, int32_t>, int32_t, int64_t>;
    column.item = sizeof(To) == 4 ? Item::kInt32 : Item::kInt64;
    if constexpr (std::is_floating_point_v<From>) {
      throw GiveUp();
    } else if constexpr (sizeof(From) == sizeof(To)) {
      column.values = reinterpret_cast<const char*>(items), column.values_owner = owner;
      if (cells.valid.bytes) CopyIds<To>(items, cells, column);
      Require(std::is_signed_v<From> || AreAllowed<To>(column, uint64_t{1} << 63, {}));
    } else {
      CopyIds<To>(items, cells, column);
    }
    Require(!rule.limit || AreAllowed<To>(column, rule.limit, rule.padding));
  });
  return column;
}

// Writes some rows of one column into the matrix of all, whose rows are `stride` apart.
template <typename Items>
void PutNumbers(const NumberRule& rule, Items items, Bits valid, int64_t rows, int64_t stride,
                float* __restrict scratch, float* __restrict to) {
  const int64_t width = rule.width, size = rows * width;
  const float least = rule.least, most = rule.most;
  const bool fills = !rule.is_required && width == 1;
  Require(fills || !valid.bytes);
  for (int64_t i = 0; i < size; ++i) scratch[i] = items[i];
  for (int64_t i = 0; valid.bytes && i < size; ++i) scratch[i] = valid[i] ? scratch[i] : 0;
  for (int64_t i = 0; fills && i < size; ++i)
    scratch[i] = scratch[i] == scratch[i] ? scratch[i] : 0;
  uint32_t outside = 0;
  for (int64_t i = 0; i < size; ++i) outside |= !(scratch[i] >= least) | !(scratch[i] <= most);
  Require(!outside);
  if (width == 1) {
#pragma GCC unroll 8
    for (int64_t row = 0; row < rows; ++row) to[row * stride] = scratch[row];
    return;
  }
  for (int64_t row = 0; row < rows; ++row)
    std::copy_n(scratch + row * width, width, to + row * stride);
}

TableColumn NumbersOf(const std::vector<NumberRule>& rules, const std::vector<Cells>& columns,
                      int64_t rows) {
  TableColumn matrix;
  matrix.item = Item::kFloat32, matrix.width = 0, matrix.is_writable = true;
  for (size_t c = 0; c < rules.size(); ++c) {
    Require(columns[c].width == rules[c].width);
    matrix.width += rules[c].width;
  }
  const Allocation values = Allocate(4 * (matrix.size = rows * matrix.width));
  matrix.values = values.data, matrix.values_owner = values.owner;
  // So many rows stay in the first-level cache while each column is written.
  const int64_t step = std::max<int64_t>(4096 / (matrix.width + 1), 16);
  std::vector<float> scratch(std::min(step, rows) * matrix.width);
  for (int64_t row = 0; row < rows; row += step) {
    float* to = values.As<float>() + row * matrix.width;
    for (size_t c = 0; c < rules.size(); to += rules[c++].width) {
      const Cells& cells = columns[c];
      WithNumbers(*cells.schema, *cells.items, [&](auto items) {
        PutNumbers(rules[c], items + (cells.first + row * cells.width), cells.valid + row,
                   std::min(step, rows - row), matrix.width, scratch.data(), to);
      });
    }
  }
  return matrix;
}

}  // namespace

std::optional<Table> Parse(const Rules& rules, const ArrowSchema& schema, const ArrowArray& batch,
                           const std::vector<size_t>& places, const Owner& owner) try {
  Require(schema.format == std::string_view("+s") && schema.n_children == batch.n_children &&
          batch.length > 0 && !batch.offset && !batch.null_count);
  const auto cells_at = [&](size_t column) {
    Require(column < places.size() && places[column] < size_t(batch.n_children));
    return CellsOf(*schema.children[places[column]], *batch.children[places[column]], batch.length);
  };
  Table table{{}, batch.length};
  table.columns.reserve(rules.ids.size() + 1);
  for (const IdRule& rule : rules.ids) {
    table.columns.push_back(IdsOf(rule, cells_at(rule.column), owner));
  }
  std::vector<Cells> numbers;
  for (const NumberRule& rule : rules.numbers) numbers.push_back(cells_at(rule.column));
  table.columns.push_back(NumbersOf(rules.numbers, numbers, batch.length));
  return table;
} catch (const GiveUp&) {
  return {};
}

}  // namespace tpuinput::plain
