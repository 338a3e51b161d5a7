#include "gather.h"

#include <algorithm>
#include <cstring>

namespace tpuinput::rows {
namespace {

constexpr int64_t kAhead = 24;  // Rows. Each is a cache miss, and these overlap.
constexpr int64_t kLine = 64;
constexpr int64_t kMostPrefetched = 8 * kLine;  // The CPU follows a longer row by itself.
constexpr int64_t kMostSwept = 1 << 20;         // More would leave the cache before its use.

void Prefetch(const char* row, int64_t bytes) {
  bytes = std::min(bytes, kMostPrefetched);
  for (int64_t at = 0; at < bytes; at += kLine) __builtin_prefetch(row + at);
  __builtin_prefetch(row + std::max<int64_t>(bytes, 1) - 1);
}

// Where the picks would touch most lines anyway, one sweep in order fetches them far sooner.
// `place` gives the address of a part's row.
template <typename Place>
void Sweep(const std::vector<Part>& parts, Picks picks, Place place) {
  const auto each = [&](auto visit) {
    for (size_t p = 0; p < parts.size(); ++p) {
      const auto [start, stop] = picks.ranges[p];
      if (start < stop) visit(place(parts[p], start), place(parts[p], stop));
    }
  };
  int64_t bytes = 0;
  each([&](const char* from, const char* to) { bytes += to - from; });
  if (bytes > std::min(picks.size * kLine, kMostSwept)) return;
  each([](const char* from, const char* to) {
    for (; from < to; from += kLine) *static_cast<const volatile char*>(from);
  });
}

const char* ValuesAt(const Part& part, int64_t row) {
  return part.values + (part.offsets ? part.offsets[row] : row * part.width) * part.item_size;
}

const char* OffsetAt(const Part& part, int64_t row) {
  return part.offsets ? reinterpret_cast<const char*>(part.offsets + row) : nullptr;
}

// Rows of `kHalf` to twice `kHalf` bytes, as two moves that may overlap.
template <int kHalf>
void CopyShortRows(const char* const* bases, Picks picks, int64_t bytes, char* out) {
  const auto row = [&](int64_t i) {
    return bases[PartOf(picks.data[i])] + RowOf(picks.data[i]) * bytes;
  };
  for (int64_t i = 0; i < picks.size; ++i, out += bytes) {
    const char* later = row(std::min(i + kAhead, picks.size - 1));
    __builtin_prefetch(later);
    __builtin_prefetch(later + bytes - 1);
    const char* from = row(i);
    std::memcpy(out, from, kHalf);
    std::memcpy(out + bytes - kHalf, from + bytes - kHalf, kHalf);
  }
}

template <typename From, typename To>
void CopyItems(const char* const* bases, Picks picks, char* out) {
  for (int64_t i = 0; i < picks.size; ++i) {
    const int64_t pick = picks.data[i];
    reinterpret_cast<To*>(out)[i] = reinterpret_cast<const From*>(bases[PartOf(pick)])[RowOf(pick)];
  }
}

// Rows of one item or none, with no branch on which.
template <typename T>
void CopyOptional(const std::vector<Part>& parts, Picks picks, const int64_t* offsets,
                  const int64_t* starts, char* out) {
  static const T none = 0;
  for (int64_t i = 0; i < picks.size; ++i) {
    const T* const choices[] = {
        &none, reinterpret_cast<const T*>(parts[PartOf(picks.data[i])].values) + starts[i]};
    reinterpret_cast<T*>(out)[offsets[i]] = *choices[offsets[i + 1] - offsets[i]];
  }
}

bool AllHave(const std::vector<Part>& parts, int64_t item_size) {
  return std::all_of(parts.begin(), parts.end(),
                     [&](const Part& part) { return part.item_size == item_size; });
}

}  // namespace

void Measure(const std::vector<Part>& parts, Picks picks, int64_t* offsets, int64_t* starts) {
  Sweep(parts, picks, OffsetAt);
  int64_t total = offsets[0] = 0;
  for (int64_t i = 0; i < picks.size; ++i) {
    const Part& part = parts[PartOf(picks.data[i])];
    const int64_t row = RowOf(picks.data[i]);
    starts[i] = part.offsets ? part.offsets[row] : row * part.width;
    total += part.offsets ? part.offsets[row + 1] - starts[i] : part.width;
    offsets[i + 1] = total;
  }
}

void CopyUniform(const std::vector<Part>& parts, Picks picks, int64_t item_size, char* out) {
  const int64_t width = parts[0].width, bytes = width * item_size;
  if (width == 0) return;
  Sweep(parts, picks, ValuesAt);
  std::vector<const char*> bases;
  for (const Part& part : parts) bases.push_back(part.values);
  if (AllHave(parts, item_size)) {
    if (bytes == 4) return CopyItems<int32_t, int32_t>(bases.data(), picks, out);
    if (bytes == 8 && width == 1) return CopyItems<int64_t, int64_t>(bases.data(), picks, out);
    if (bytes <= 16) return CopyShortRows<8>(bases.data(), picks, bytes, out);
    if (bytes <= 32) return CopyShortRows<16>(bases.data(), picks, bytes, out);
    if (bytes <= 64) return CopyShortRows<32>(bases.data(), picks, bytes, out);
  } else if (width == 1 && AllHave(parts, 4)) {
    return CopyItems<int32_t, int64_t>(bases.data(), picks, out);
  }
  for (int64_t i = 0; i < picks.size; ++i) {
    const int64_t next = picks.data[std::min(i + kAhead / 2, picks.size - 1)];
    const Part &later = parts[PartOf(next)], &part = parts[PartOf(picks.data[i])];
    Prefetch(later.values + RowOf(next) * width * later.item_size, width * later.item_size);
    CopyRow(part.values + RowOf(picks.data[i]) * width * part.item_size, part.item_size, width,
            item_size, out + i * bytes);
  }
}

void CopyRagged(const std::vector<Part>& parts, Picks picks, const int64_t* offsets,
                const int64_t* starts, int64_t item_size, char* out) {
  uint64_t lengths = 0;
  for (int64_t i = 0; i < picks.size; ++i) lengths |= offsets[i + 1] - offsets[i];
  if (lengths == 0) return;
  Sweep(parts, picks, ValuesAt);
  if (lengths == 1 && AllHave(parts, item_size)) {
    return item_size == 4 ? CopyOptional<int32_t>(parts, picks, offsets, starts, out)
                          : CopyOptional<int64_t>(parts, picks, offsets, starts, out);
  }
  for (int64_t i = 0; i < picks.size; ++i) {
    const int64_t next = std::min(i + kAhead / 2, picks.size - 1);
    const Part &later = parts[PartOf(picks.data[next])], &part = parts[PartOf(picks.data[i])];
    Prefetch(later.values + starts[next] * later.item_size,
             (offsets[next + 1] - offsets[next]) * later.item_size);
    if (const int64_t count = offsets[i + 1] - offsets[i]) {
      CopyRow(part.values + starts[i] * part.item_size, part.item_size, count, item_size,
              out + offsets[i] * item_size);
    }
  }
}

}  // namespace tpuinput::rows
