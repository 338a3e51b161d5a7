#include "split.h"

#include <algorithm>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace tpuinput::cells {
namespace {

constexpr size_t kRun = 64, kShortCell = 16;
constexpr int64_t kTileRows = 64;  // Their text and their ends stay in the nearest cache.

// Returns a bit for each of the `kRun` bytes that is `wanted`.
uint64_t Matches(const char* run, char wanted) {
  uint64_t bits = 0;
#ifdef __SSE2__
  for (size_t at = 0; at < kRun; at += 16) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(run + at));
    const uint64_t own = _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8(wanted)));
    bits |= own << at;
  }
#else
  for (size_t at = 0; at < kRun; ++at) bits |= uint64_t{run[at] == wanted} << at;
#endif
  return bits;
}

// Writes 0, and then the place after each cell's delimiter or line end.
bool FindEnds(std::string_view text, char delimiter, char line_end, int64_t rows, int64_t cells,
              uint32_t* ends) {
  uint32_t *next = ends, *const last = ends + 1 + cells;
  *next++ = 0;
  for (size_t at = 0; at < text.size(); at += kRun) {
    char tail[kRun];
    const char* run = text.data() + at;
    if (at + kRun > text.size()) {
      std::memset(tail, 0, kRun);
      std::memcpy(tail, run, text.size() - at);
      run = tail;
    }
    const uint64_t line_ends = Matches(run, line_end);
    for (uint64_t bits = line_ends; bits; bits &= bits - 1) --rows;
    // Twelve at a time, whether there are as many or not, since a branch on each is mispredicted.
    for (uint64_t bits = line_ends | Matches(run, delimiter); bits;) {
      for (int i = 0; i < 12; ++i) {
        *next = static_cast<uint32_t>(at + 1 + __builtin_ctzll(bits | uint64_t{1} << 63));
        next += bits != 0;
        bits &= bits - 1;
      }
    }
    if (next > last) return false;
  }
  return next == last && rows == 0 && last[-1] == text.size();
}

}  // namespace

bool SplitPlain(std::string_view text, char delimiter, int64_t num_rows, int64_t num_cells,
                const std::vector<int64_t>& places, const SplitOutput& out) {
  const bool is_tidy = delimiter == kTidyDelimiter;
  const char line_end = is_tidy ? kTidyLineEnd : '\n';
  if (!is_tidy && (text.find('"') != text.npos || text.find('\r') != text.npos)) return false;
  if (!FindEnds(text, delimiter, line_end, num_rows, num_rows * num_cells, out.ends)) return false;
  std::vector<uint32_t> sizes(num_cells);  // Of each column, with its delimiters.
  for (int64_t row = 0; row < num_rows; ++row) {
    const uint32_t* ends = out.ends + row * num_cells;
    if (text[ends[num_cells] - 1] != line_end) return false;
    for (int64_t cell = 0; cell < num_cells; ++cell) sizes[cell] += ends[cell + 1] - ends[cell];
  }
  // The delimiters leave a gap after each column, which a short cell's copy may run into.
  int64_t start = 0;
  for (size_t i = 0; i < places.size(); start += sizes[places[i++]]) {
    out.offsets[i * (num_rows + 1)] = start;
  }
  const bool has_gaps = num_rows >= static_cast<int64_t>(kShortCell);
  const size_t safe = has_gaps ? text.size() - kShortCell : 0;
  for (int64_t first = 0; first < num_rows; first += kTileRows) {
    const int64_t stop = std::min(first + kTileRows, num_rows);
    for (size_t i = 0; i < places.size(); ++i) {
      int64_t* offsets = out.offsets + i * (num_rows + 1);
      const uint32_t* ends = out.ends + first * num_cells + places[i];
      char* const data = out.data;
      for (int64_t row = first, at = offsets[first]; row < stop; ++row, ends += num_cells) {
        const size_t from = ends[0], size = ends[1] - from - 1;
        if (size <= kShortCell && from < safe) {
          std::memcpy(data + at, text.data() + from, kShortCell);
        } else {
          std::memcpy(data + at, text.data() + from, size);
        }
        offsets[row + 1] = at += size;
      }
    }
  }
  return true;
}

}  // namespace tpuinput::cells
