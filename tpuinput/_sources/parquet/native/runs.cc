#include "runs.h"

#include <algorithm>
#include <array>
#include <utility>

namespace tpuinput::parquet {
namespace {

// Calls `repeated(first, count, level)` or `packed(first, count, bytes)` for each run.
template <typename Repeated, typename Packed>
void ForEachRun(std::string_view runs, int width, uint32_t count, Repeated repeated,
                Packed packed) {
  Cursor in{runs};
  for (uint32_t done = 0; done < count;) {
    const uint64_t head = in.Varint(), length = uint32_t(head >> 1) * uint64_t{head & 1 ? 8u : 1u};
    const uint32_t run = std::min<uint64_t>(length, count - done);
    const std::string_view bytes = in.Bytes(head & 1 ? (uint64_t{run} * width + 7) / 8 : 1);
    Require(in.ok && run > 0);
    head & 1 ? packed(done, run, bytes.data()) : repeated(done, run, uint8_t(bytes[0]));
    done += run;
  }
}

inline uint32_t IndexAt(const char* packed, uint64_t place, int width) {
  const uint64_t bit = place * width;
  return Load<uint64_t>(packed + bit / 8) >> bit % 8 & ((uint64_t{1} << width) - 1);
}

// Eight indexes end on a byte, so with a constant width every shift is a constant too.
template <typename T, int kWidth>
void LookUpGroups(const char* packed, size_t groups, const T* dictionary, uint32_t entries, T* to) {
  for (; groups > 0; --groups, packed += kWidth, to += 8) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const uint32_t index = IndexAt(packed, i, kWidth);
      Require(index < entries);
      to[i] = dictionary[index];
    }
  }
}

constexpr int kMostWidth = 24;

template <typename T, int... kWidth>
constexpr auto ByWidth(std::integer_sequence<int, kWidth...>) {
  return std::array{LookUpGroups<T, kWidth>...};
}

}  // namespace

std::vector<uint32_t> PlacesOfZeros(std::string_view runs, uint32_t count) {
  std::vector<uint32_t> places;
  const auto repeated = [&](uint32_t first, uint32_t run, uint8_t level) {
    Require(level <= 1);
    for (uint32_t i = 0; level == 0 && i < run; ++i) places.push_back(first + i);
  };
  const auto packed = [&](uint32_t first, uint32_t run, const char* bytes) {
    for (uint32_t i = 0; i < run; i += 64) {
      uint64_t zeros =
          ~Load<uint64_t>(bytes + i / 8) & ~uint64_t{0} >> (64 - std::min(run - i, 64u));
      for (; zeros; zeros &= zeros - 1) places.push_back(first + i + __builtin_ctzll(zeros));
    }
  };
  ForEachRun(runs, 1, count, repeated, packed);
  return places;
}

std::vector<uint8_t> LevelsUnlessAll(std::string_view runs, uint32_t count, uint8_t most) {
  const int width = most > 1 ? 2 : 1;
  std::vector<uint8_t> levels;
  const auto place = [&](uint32_t first) {
    levels.resize(count, most);
    return levels.data() + first;
  };
  const auto repeated = [&](uint32_t first, uint32_t run, uint8_t level) {
    Require(level <= most);
    if (level != most) std::fill_n(place(first), run, level);
  };
  const auto packed = [&](uint32_t first, uint32_t run, const char* bytes) {
    uint32_t others = 0;  // Some writers pack every level.
    for (uint32_t i = 0; levels.empty() && i < run; ++i) others |= IndexAt(bytes, i, width) ^ most;
    if (levels.empty() && !others) return;
    uint8_t *const to = place(first), highest = 0;
    for (uint32_t i = 0; i < run; ++i)
      highest = std::max(highest, to[i] = IndexAt(bytes, i, width));
    Require(highest <= most);
  };
  ForEachRun(runs, width, count, repeated, packed);
  return levels;
}

IndexReader::IndexReader(std::string_view page) : in_{page}, width_(in_.Byte()) {
  Require(width_ <= kMostWidth);
}

template <typename T>
void IndexReader::Read(const T* dictionary, uint32_t entries, size_t count, T* to) {
  static constexpr auto kLookUp = ByWidth<T>(std::make_integer_sequence<int, kMostWidth + 1>());
  while (count > 0) {
    if (used_ == length_) {
      const uint64_t head = in_.Varint();
      used_ = 0, length_ = uint32_t(head >> 1), packed_ = nullptr;
      if (head & 1) {  // The last run may lack its padding.
        const std::string_view bytes = in_.Bytes(std::min(length_ * width_, in_.rest.size()));
        packed_ = bytes.data(), length_ = width_ ? 8 * bytes.size() / width_ : 8 * length_;
      } else {
        repeated_ = in_.LittleEndian((width_ + 7) / 8);
      }
      Require(in_.ok && length_ > 0);
    }
    const uint64_t run = std::min<uint64_t>(count, length_ - used_), end = used_ + run;
    count -= run;
    if (to && !packed_) {
      Require(repeated_ < entries);
      to = std::fill_n(to, run, dictionary[repeated_]);
    }
    while (to && packed_ && used_ < end) {
      if (const size_t groups = used_ % 8 ? 0 : (end - used_) / 8) {
        kLookUp[width_](packed_ + used_ / 8 * width_, groups, dictionary, entries, to);
        used_ += 8 * groups, to += 8 * groups;
      } else {
        const uint32_t index = IndexAt(packed_, used_++, width_);
        Require(index < entries);
        *to++ = dictionary[index];
      }
    }
    used_ = end;
  }
}

template void IndexReader::Read(const uint32_t*, uint32_t, size_t, uint32_t*);
template void IndexReader::Read(const uint64_t*, uint32_t, size_t, uint64_t*);

}  // namespace tpuinput::parquet
