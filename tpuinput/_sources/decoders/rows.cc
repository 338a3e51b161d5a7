#include "rows.h"

#include <algorithm>
#include <cctype>
#include <unordered_set>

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
  bool stray_quote = false;  // It opens on one line, and closes inside a cell of another.
};

struct Cell {
  std::string_view text;
  bool quoted;
};

// Walks a row cell by cell. This is the slow way, for quotes and unusual delimiters.
Walk WalkRow(std::string_view text, size_t at, const Dialect& dialect, std::vector<Cell>& cells) {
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
    const bool opens = dialect.quoting && text.substr(first, 1) == "\"";
    if (delimiter == " ") at = first;
    const size_t closed = opens ? CloseQuote(text, first, dialect.escapes) : at;
    if (closed == kNoEnd) return {};
    size_t end = closed;
    for (; !ends_cell(end); ++end) {
      if (dialect.escapes && text[end] == '\\' && text.substr(end + 1, 1) != "\r" &&
          end + 1 < text.size()) {
        walk.inner_lines += text[++end] == '\n';
      }
    }
    // With more text after them, as in `"Best" of`, the quotes are part of the cell.
    const bool quoted = opens && past_spaces(closed) >= end;
    const int64_t lines = opens ? CountLineEnds(text.substr(first, closed - first)) : 0;
    walk.stray_quote |= lines && !quoted;
    walk.inner_lines += lines;
    cells.push_back(
        {quoted ? text.substr(first + 1, closed - first - 2) : text.substr(at, end - at), quoted});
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

// Two stray quotes make one row of many. Between tabs, where quotes are rare, a line break and a
// row's tabs show it. Elsewhere, all the lines must be alike.
bool HasSwallowedRows(std::string_view row, const std::vector<Cell>& cells,
                      const Dialect& dialect) {
  const char delimiter = dialect.delimiter[0];
  const int64_t wanted = 1 + (dialect.num_cells - 1) * dialect.delimiter.size();
  if (delimiter == '\t') {
    return std::any_of(cells.begin(), cells.end(), [&](const Cell& cell) {
      return CountLineEnds(cell.text) &&
             CountCells(cell.text, '\t') >= std::max<int64_t>(wanted, 2);
    });
  }
  const auto has_number = [&](size_t at) {
    return std::isdigit(static_cast<uint8_t>(row[at])) != 0;
  };
  for (size_t at = 0, end; at != kNoEnd; at = row.find_first_not_of("\r\n", end)) {
    end = row.find_first_of("\r\n", at);
    const bool differs = has_number(at) != has_number(row[0] == '"');
    if (CountCells(row.substr(at, end - at), delimiter) != wanted || (at && differs)) return false;
  }
  return wanted > 1;
}

void AppendCell(std::vector<char>& out, const Cell& cell, const Dialect& dialect) {
  const std::string_view text = cell.text;
  if (!dialect.escapes && (!cell.quoted || text.find('"') == kNoEnd)) {
    return void(out.insert(out.end(), text.begin(), text.end()));
  }
  for (size_t i = 0; i < text.size(); ++i) {
    char c = text[i];
    const char next = i + 1 < text.size() ? text[i + 1] : 0;
    const bool escapes = c == '\\' && dialect.escapes;
    // Databases, which write tabs, spell these three with letters. Spark leaves C:\temp as it is.
    const size_t letter = dialect.delimiter == "\t" ? std::string_view("tnr").find(next) : kNoEnd;
    if (escapes && letter != kNoEnd) {
      c = "\t\n\r"[letter], ++i;
    } else if (escapes ? next == c || next == '"' || next == '\n' || next == dialect.delimiter[0]
                       : cell.quoted && c == '"' && next == c) {
      c = next, ++i;
    }
    out.push_back(c);
  }
}

// Appends a row to `rows.tidy`, from its cells if it was walked, or returns what is wrong with it.
RowFault Tidy(std::string_view line, const std::vector<Cell>& cells, bool has_end,
              const Dialect& dialect, Rows& rows) {
  const char delimiter = dialect.delimiter[0];
  int64_t count = rows.cells_found = cells.empty() ? CountCells(line, delimiter) : cells.size();
  // Spare cells are harmless while they are empty, as after a trailing delimiter.
  for (; count > dialect.num_cells; --count) {
    const size_t cut = cells.empty() ? line.rfind(delimiter) : 0;
    const std::string_view spare = cells.empty() ? line.substr(cut + 1) : cells[count - 1].text;
    if (spare.find_first_not_of(' ') != kNoEnd) return RowFault::kCellCount;
    line = line.substr(0, cut);
  }
  if (count < dialect.num_cells && !has_end) return RowFault::kCutShort;
  if (count < dialect.num_cells && !dialect.pad_short_lines) return RowFault::kCellCount;
  if (cells.empty()) {
    const auto first = rows.tidy.insert(rows.tidy.end(), line.begin(), line.end());
    std::transform(first, rows.tidy.end(), first,
                   [=](char c) { return c == delimiter ? kTidyDelimiter : c; });
  }
  for (int64_t i = 0; !cells.empty() && i < count; ++i) {
    if (i) rows.tidy.push_back(kTidyDelimiter);
    AppendCell(rows.tidy, cells[i], dialect);
  }
  rows.tidy.insert(rows.tidy.end(), dialect.num_cells - count, kTidyDelimiter);
  rows.tidy.push_back(kTidyLineEnd);
  return RowFault::kNone;
}

}  // namespace

Rows FindRows(std::string_view text, bool at_end, const Dialect& dialect, int64_t max_rows,
              bool tidy) {
  Rows rows;
  if (tidy) rows.tidy.reserve(text.size() + 1);
  const bool plain = dialect.delimiter.size() == 1 && dialect.delimiter != " ";
  NextOf line_feed(text, '\n'), carriage_return(text, '\r'), quote(text, '"');
  std::vector<Cell> cells;

  size_t start = 0;
  while (start < text.size() && static_cast<int64_t>(rows.lines.size()) < max_rows) {
    // A run of blank lines, which may be long, is passed up to its last.
    for (; dialect.skip_blank_lines && start + 2 < text.size() && EndsLine(text[start]) &&
           EndsLine(text[start + 1]) && EndsLine(text[start + 2]);
         ++start) {
      rows.lines_used += text[start] == '\n' || text[start + 1] != '\n';
    }
    rows.bytes_used = static_cast<int64_t>(start);
    Walk walk{std::min(line_feed.From(start), carriage_return.From(start))};
    cells.clear();
    if ((dialect.quoting && quote.From(start) < walk.end) || (tidy && !plain) || dialect.escapes) {
      walk = WalkRow(text, start, dialect, cells);
    }
    // A last "\r" may be half of "\r\n".
    if (!at_end && (walk.end >= text.size() || text.substr(walk.end) == "\r")) break;
    const std::string_view line = text.substr(start, walk.end - start);
    if (const bool open = walk.end == kNoEnd || walk.stray_quote;
        open || line.size() > dialect.max_row_bytes) {
      rows.fault = open ? RowFault::kOpenQuote : RowFault::kTooLong;
      break;
    }
    if (!IsSkipped(line, dialect)) {
      if (tidy) {
        const bool doubts = walk.inner_lines && dialect.doubts_quotes;
        rows.fault = doubts && HasSwallowedRows(line, cells, dialect)
                         ? RowFault::kSwallowedRows
                         : Tidy(line, cells, walk.end < text.size(), dialect, rows);
        if (rows.fault != RowFault::kNone) break;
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

std::vector<int64_t> MiscountedRows(const Column& rows, const Dialect& dialect) {
  std::vector<int64_t> miscounted;
  for (int64_t row = 0; row < rows.num_cells; ++row) {
    const RowFault fault = FindRows(rows.at(row), true, dialect, 1, true).fault;
    if (fault == RowFault::kCellCount) miscounted.push_back(row);
  }
  return miscounted;
}

std::vector<std::string> JsonKeys(std::string_view text) {
  std::unordered_set<std::string_view> keys;
  for (size_t at = text.find('"'), end; at != kNoEnd; at = text.find('"', end)) {
    for (end = at + 1; end < text.size() && text[end] != '"'; ++end) end += text[end] == '\\';
    const size_t next = text.find_first_not_of(" \t", ++end);
    if (next != kNoEnd && text[next] == ':') keys.insert(text.substr(at, end - at));
  }
  return {keys.begin(), keys.end()};
}

}  // namespace tpuinput::cells
