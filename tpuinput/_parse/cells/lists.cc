#include "lists.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <initializer_list>

namespace tpuinput::cells {
namespace {

using Text = std::string_view;
constexpr size_t kNone = Text::npos;

bool IsSpace(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }
bool IsQuote(char c) { return c == '\'' || c == '"'; }
bool IsDigit(char c) { return c >= '0' && c <= '9'; }
bool Starts(Text text, Text start) { return text.substr(0, start.size()) == start; }

bool IsOneOf(Text text, std::initializer_list<Text> options) {
  return std::find(options.begin(), options.end(), text) != options.end();
}

char CloserOf(char open) { return open == '[' ? ']' : open == '{' ? '}' : open == '(' ? ')' : 0; }

bool IsNull(Text word) { return IsOneOf(word, {"None", "nan", "NaN", "null", "NULL", "<NA>"}); }

bool IsNumeral(Text word) {
  const size_t first = word.find_first_not_of("+-.");
  return first != kNone && IsDigit(word[first]) &&
         word.find_first_not_of("0123456789+-.eE") == kNone;
}

// Whether the brackets in `text` pair up, so that those around it belong together.
bool IsBalanced(Text text, char open) {
  int64_t depth = 0;
  for (char c : text) {
    if ((depth += (c == open) - (c == CloserOf(open))) < 0) return false;
  }
  return true;
}

bool TakeHex(Text& text, size_t digits, uint32_t& code) {
  if (text.size() < digits) return false;
  const char* end = text.data() + digits;
  const bool whole = std::from_chars(text.data(), end, code, 16).ptr == end;
  text.remove_prefix(digits);
  return whole;
}

void AppendUtf8(uint32_t code, std::string& out) {
  const int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  out.push_back(static_cast<char>((more ? 0xff80 >> more : 0) | code >> 6 * more));
  for (int i = more - 1; i >= 0; --i) out.push_back(static_cast<char>(0x80 | (code >> 6 * i & 63)));
}

// Undoes the escape of Python or JSON whose backslash `text` has just passed.
bool TakeEscape(Text& text, bool is_bytes, std::string& out) {
  if (text.empty()) return false;
  const char kind = text[0];
  text.remove_prefix(1);
  if (const size_t at = Text("\\'\"/bfnrt").find(kind); at != kNone) {
    out.push_back("\\'\"/\b\f\n\r\t"[at]);
    return true;
  }
  const size_t digits = kind == 'x' ? 2 : kind == 'u' ? 4 : kind == 'U' ? 8 : 0;
  uint32_t code = 0, low = 0;
  if (!digits || !TakeHex(text, digits, code) || code > 0x10ffff) return false;
  if (code >> 10 == 0x36 && Starts(text, "\\u")) {  // JSON writes a pair of surrogates.
    text.remove_prefix(2);
    if (!TakeHex(text, 4, low) || low >> 10 != 0x37) return false;
    code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
  }
  is_bytes ? out.push_back(static_cast<char>(code)) : AppendUtf8(code, out);
  return code >> 11 != 0x1b;
}

bool StartsQuoted(Text text) {
  if (text.size() > 1 && (text[0] == 'b' || text[0] == 'u')) text.remove_prefix(1);
  return !text.empty() && IsQuote(text[0]);
}

}  // namespace

Text Trim(Text text) {
  while (!text.empty() && IsSpace(text.front())) text.remove_prefix(1);
  while (!text.empty() && IsSpace(text.back())) text.remove_suffix(1);
  return text;
}

bool ListReader::Open(Text cell) {
  cell = Trim(cell);
  if (cell.size() < 2 || Text("])}").find(cell.back()) == kNone) return false;
  items_.clear();
  bare_.clear();
  unescaped_.clear();
  unescaped_.reserve(cell.size());
  bracket_ = cell.front();
  body_ = Trim(cell.substr(1, cell.size() - 2));
  if (CloserOf(bracket_)) return CloserOf(bracket_) == cell.back();

  const size_t open = cell.find('(');
  if (open == kNone || cell.back() != ')' ||
      !IsOneOf(cell.substr(0, open),
               {"array", "np.array", "tensor", "Index", "list", "set", "frozenset", "deque",
                "dict_keys", "dict_values", "WrappedArray", "ArraySeq", "ArrayBuffer", "List"})) {
    return false;
  }
  bracket_ = 'f';
  body_ = Trim(cell.substr(open + 1, cell.size() - open - 2));
  // What follows the inner list is of no account, as in array([1, 2], dtype=int32).
  if (Starts(body_, "[") || Starts(body_, "{")) {
    const size_t close = body_.rfind(CloserOf(body_[0]));
    if (close != kNone) body_ = Trim(body_.substr(1, close - 1));
  }
  return true;
}

bool ListReader::TakeQuoted(Text& text) {
  const bool is_bytes = text[0] == 'b';
  text.remove_prefix(!IsQuote(text[0]));
  const char stops[] = {text[0], '\\'};
  text.remove_prefix(1);
  const size_t start = unescaped_.size();
  while (true) {
    const size_t stop = text.find_first_of(Text(stops, 2));
    if (stop == kNone) return false;
    const bool closes = text[stop] == stops[0];
    unescaped_.append(text.substr(0, stop));
    text.remove_prefix(stop + 1);
    if (closes) break;
    if (!TakeEscape(text, is_bytes, unescaped_)) return false;
  }
  items_.push_back(Text(unescaped_).substr(start));
  return true;
}

// Takes items that commas, spaces or the separator part. Those with no quotes go in `bare_` too.
bool ListReader::Tokens(Text separator) {
  Text rest = body_;
  const auto gap_at = [&](size_t i) -> size_t {
    if (!separator.empty() && rest[i] == separator[0] && Starts(rest.substr(i), separator)) {
      return separator.size();
    }
    return rest[i] == ',' || IsSpace(rest[i]);
  };
  while (!rest.empty()) {
    if (const size_t gap = gap_at(0)) {
      rest.remove_prefix(gap);
      continue;
    }
    const size_t call = Starts(rest, "np.") ? rest.substr(0, 16).find('(') : kNone;  // np.int64(4)
    if (call != kNone) rest.remove_prefix(call + 1);
    if (StartsQuoted(rest)) {
      if (!TakeQuoted(rest) || Starts(Trim(rest), ":")) return false;
    } else {
      size_t end = 0;
      while (end < rest.size() && !gap_at(end) && (call == kNone || rest[end] != ')')) ++end;
      items_.push_back(rest.substr(0, end));
      bare_.push_back(items_.back());
      rest.remove_prefix(end);
    }
    if (call != kNone && !Starts(rest, ")")) return false;
    rest.remove_prefix(call != kNone);
  }
  return true;
}

Listed ListReader::Numerals(Text cell, Text separator) {
  // To an accountant, (5) is minus five.
  if (!Open(cell) || (bracket_ == '(' && !body_.empty() && body_.find(',') == kNone)) {
    return Listed::kNo;
  }
  return Tokens(separator) ? Listed::kYes : Listed::kUnreadable;
}

Listed ListReader::Words(Text cell, Text separator) {
  if (!Open(cell)) return Listed::kNo;
  const auto is_lost = [](Text word) { return IsNull(word) || word == "..."; };
  const auto is_typed = [&](Text word) { return IsNumeral(word) || is_lost(word); };
  const bool tokens = Tokens({}), has_comma = body_.find(',') != kNone;
  if (tokens && std::all_of(bare_.begin(), bare_.end(), is_typed)) {
    const bool is_one = items_.size() == 1 && !has_comma;
    if (is_one && (bracket_ == '(' || (separator.empty() && !bare_.empty()))) return Listed::kNo;
    const bool lost = std::any_of(bare_.begin(), bare_.end(), is_lost);
    return lost || separator.empty() ? Listed::kUnreadable : Listed::kYes;
  }
  const bool nests = Starts(body_, "[") || Starts(body_, "{") || Starts(body_, "Row(") ||
                     Starts(body_, "array(") || (Starts(body_, "(") && body_.back() == ')');
  if (bracket_ == '(')
    return has_comma && (nests || StartsQuoted(body_) || body_.find(",[") != kNone)
               ? Listed::kUnreadable
               : Listed::kNo;
  if (bracket_ != 'f' && !StartsQuoted(body_) && !IsBalanced(body_, bracket_)) return Listed::kNo;
  if (nests || (StartsQuoted(body_) && !(bracket_ == '{' && body_[0] == '"'))) {
    return Listed::kUnreadable;
  }
  return BareWords(separator);
}

// Spark and Postgres write words with no quotes, which is also how a word in brackets looks.
Listed ListReader::BareWords(Text separator) {
  const bool has_comma = body_.find(',') != kNone;
  if (Trim(separator) == ",") {
    separator = ",";
  } else if (has_comma || bracket_ == 'f' || body_[0] == '"') {
    return Listed::kUnreadable;
  } else if (separator.empty() || body_.find(separator) == kNone) {
    return Listed::kNo;
  }
  items_.clear();
  unescaped_.clear();
  for (Text rest = body_; !rest.empty();) {
    const bool quoted = bracket_ == '{' && rest[0] == '"';
    if (quoted && !TakeQuoted(rest)) return Listed::kUnreadable;
    const size_t end = std::min(rest.find(separator), rest.size());
    const Text word = Trim(rest.substr(0, end));
    const bool is_map = bracket_ == '{' && word.find(" -> ") != kNone;
    if (quoted ? !word.empty() : is_map || IsOneOf(word, {"null", "NULL", "..."})) {
      return Listed::kUnreadable;
    }
    if (!quoted) items_.push_back(word);
    rest = Trim(rest.substr(std::min(end + separator.size(), rest.size())));
  }
  return Listed::kYes;
}

}  // namespace tpuinput::cells
