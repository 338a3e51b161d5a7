#include "rows.h"

#include <algorithm>

namespace tpuinput::cells {
namespace {

constexpr size_t kNoEnd = std::string_view::npos;

// Remembers where a character comes next, so one that is rare costs one search a block.
class NextOf {
 public:
  NextOf(std::string_view text, char wanted) : text_(text), wanted_(wanted) { Search(0); }

  size_t From(size_t position) {
    if (next_ < position) Search(position);
    return next_;
  }

 private:
  void Search(size_t from) { next_ = std::min(text_.find(wanted_, from), text_.size()); }

  std::string_view text_;
  char wanted_;
  size_t next_ = 0;
};

bool EndsLine(char c) { return c == '\n' || c == '\r'; }

int64_t CountLineEnds(std::string_view text) {
  int64_t count = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    count += text[i] == '\n' || (text[i] == '\r' && text.substr(i + 1, 1) != "\n");
  }
  return count;
}

bool IsSkipped(std::string_view line, const Dialect& dialect) {
  if (!dialect.skip_blank_lines) return false;
  return std::all_of(line.begin(), line.end(), [&](char c) {
    if (c == ' ') return true;
    if (dialect.delimiter.find(c) != kNoEnd) return dialect.skip_empty_lines;
    return c == '\t' || (c == '"' && dialect.quoting && dialect.skip_empty_lines);
  });
}

// Returns the place after the quote that closes the one at `open`.
size_t CloseQuote(std::string_view text, size_t open, bool escapes) {
  for (size_t at = open + 1;; at += 2) {
    at = escapes ? text.find_first_of("\"\\", at) : text.find('"', at);
    if (at == kNoEnd) return kNoEnd;
    if (text[at] == '"' && text.substr(at + 1, 1) != "\"") return at + 1;
  }
}

struct Walk {
  size_t end = kNoEnd;  // Of the row, before its line end. kNoEnd if a quote is never closed.
  int64_t inner_lines = 0;
  bool stray_quote = false;
};

// Walks a row cell by cell. This is the slow way, for quotes and unusual delimiters.
Walk WalkRow(std::string_view text, size_t at, const Dialect& dialect,
             std::vector<std::string_view>& cells) {
  const std::string_view delimiter = dialect.delimiter;
  const auto past_spaces = [&](size_t i) {
    return std::min(text.find_first_not_of(' ', i), text.size());
  };
  const auto ends_cell = [&](size_t i) {
    return i == text.size() || EndsLine(text[i]) ||
           (text[i] == delimiter[0] && text.substr(i, delimiter.size()) == delimiter);
  };
  Walk walk;
  cells.clear();
  while (true) {
    const size_t first = past_spaces(at);
    const bool quoted = dialect.quoting && text.substr(first, 1) == "\"";
    const bool strip = quoted || dialect.strip_spaces || delimiter == " ";
    if (strip) at = first;
    const size_t closed = quoted ? CloseQuote(text, at, dialect.escapes) : at;
    if (closed == kNoEnd) return walk;
    size_t end = closed;
    for (; !ends_cell(end); ++end) {
      if (dialect.escapes && text[end] == '\\' && text.substr(end + 1, 1) != "\r" &&
          end + 1 < text.size()) {
        walk.inner_lines += text[++end] == '\n';
      }
    }
    size_t last = end;
    while (strip && last > closed && text[last - 1] == ' ') --last;
    if (quoted) {
      // A quote that opens on one line and closes inside a cell of another has swallowed rows.
      const int64_t lines = CountLineEnds(text.substr(at, closed - at));
      walk.inner_lines += lines;
      walk.stray_quote |= lines > 0 && last > closed;
    }
    cells.push_back(text.substr(at, last - at));
    if (end == text.size() || EndsLine(text[end])) {
      walk.end = end;
      return walk;
    }
    at = end + delimiter.size();
  }
}

int64_t CountCells(std::string_view line, char delimiter) {
  int64_t count = 1;
  // A byte-wide sum vectorises best, and cannot overflow within one run.
  for (size_t start = 0; start < line.size(); start += 240) {
    uint8_t sum = 0;
    for (char c : line.substr(start, 240)) sum += c == delimiter;
    count += sum;
  }
  return count;
}

void Append(std::vector<char>& out, std::string_view text) {
  out.insert(out.end(), text.begin(), text.end());
}

// Writes a cell that may have escapes, in the quotes that Arrow reads.
void AppendUnescaped(std::vector<char>& out, std::string_view cell, const Dialect& dialect) {
  const bool quoted = dialect.quoting && cell.size() > 1 && cell[0] == '"' && cell.back() == '"';
  if (quoted) cell = cell.substr(1, cell.size() - 2);
  out.push_back('"');
  for (size_t i = 0; i < cell.size(); ++i) {
    char c = cell[i];
    const char next = i + 1 < cell.size() ? cell[i + 1] : 0;
    // Databases, which write tabs, spell these three with letters. Spark leaves C:\temp as it is.
    const size_t letter = dialect.delimiter == "\t" ? std::string_view("tnr").find(next) : kNoEnd;
    if (c == '\\' && letter != kNoEnd) {
      c = "\t\n\r"[letter], ++i;
    } else if (c == '\\' ? next == c || next == '"' || next == '\n' || next == dialect.delimiter[0]
                         : quoted && c == '"' && next == c) {
      c = next, ++i;
    }
    out.insert(out.end(), 1 + (c == '"'), c);
  }
  out.push_back('"');
}

}  // namespace

Rows FindRows(std::string_view text, bool at_end, const Dialect& dialect, int64_t max_rows,
              bool tidy) {
  Rows rows;
  if (tidy) rows.tidy.reserve(text.size() + 1);
  const char separator = dialect.tidy_delimiter;
  const bool plain = dialect.delimiter == std::string_view(&separator, 1) && !dialect.strip_spaces;
  NextOf line_feed(text, '\n'), carriage_return(text, '\r'), quote(text, '"');
  std::vector<std::string_view> cells;

  size_t start = 0;
  while (start < text.size() && static_cast<int64_t>(rows.lines.size()) < max_rows) {
    Walk walk;
    walk.end = std::min(line_feed.From(start), carriage_return.From(start));
    const bool walked =
        (dialect.quoting && quote.From(start) < walk.end) || (tidy && !plain) || dialect.escapes;
    if (walked) walk = WalkRow(text, start, dialect, cells);
    // A last "\r" may be half of "\r\n".
    if (!at_end && (walk.end >= text.size() || text.substr(walk.end) == "\r")) break;
    if (walk.end == kNoEnd || walk.stray_quote) {
      rows.fault = RowFault::kOpenQuote;
      break;
    }

    std::string_view line = text.substr(start, walk.end - start);
    if (line.size() > dialect.max_row_bytes) {
      rows.fault = RowFault::kTooLong;
      break;
    }
    if (!IsSkipped(line, dialect)) {
      if (tidy) {
        int64_t count = walked ? static_cast<int64_t>(cells.size()) : CountCells(line, separator);
        rows.cells_found = count;
        // Spare cells are harmless while they are empty, as after a trailing delimiter.
        for (; count > dialect.num_cells; --count) {
          const size_t cut = walked ? 0 : line.rfind(separator);
          const std::string_view spare = walked ? cells[count - 1] : line.substr(cut + 1);
          if (spare != "\"\"" && spare.find_first_not_of(' ') != kNoEnd) break;
          line = line.substr(0, cut);
        }
        if (count > dialect.num_cells || (count < dialect.num_cells && !dialect.pad_short_lines)) {
          rows.fault = RowFault::kCellCount;
          break;
        }
        if (!walked) Append(rows.tidy, line);
        for (int64_t i = 0; walked && i < count; ++i) {
          if (i) rows.tidy.push_back(separator);
          dialect.escapes ? AppendUnescaped(rows.tidy, cells[i], dialect)
                          : Append(rows.tidy, cells[i]);
        }
        rows.tidy.insert(rows.tidy.end(), dialect.num_cells - count, separator);
        rows.tidy.push_back('\n');
      }
      rows.lines.push_back(rows.lines_used);
      rows.starts.push_back(static_cast<int64_t>(start));
    }
    rows.lines_used += 1 + walk.inner_lines;
    start = std::min(text.size(), walk.end + (text.substr(walk.end, 2) == "\r\n" ? 2 : 1));
    rows.bytes_used = static_cast<int64_t>(start);
  }
  return rows;
}

}  // namespace tpuinput::cells
