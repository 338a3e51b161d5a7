#include "lists.h"

#include <algorithm>
#include <charconv>

namespace tpuinput::cells {
namespace {

using Text = std::string_view;
constexpr size_t kNone = Text::npos;
constexpr Text kNameCharacters = "abcdefghijklmnopqrstuvwxyz0123456789_";

bool IsSpace(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }
bool IsQuote(char c) { return c == '\'' || c == '"'; }
bool Has(Text text, Text part) { return text.find(part) != kNone; }
bool Starts(Text text, Text start) { return text.substr(0, start.size()) == start; }

bool IsOneOf(Text text, std::initializer_list<Text> options) {
  return std::find(options.begin(), options.end(), text) != options.end();
}

char CloserOf(char open) { return open == '[' ? ']' : open == '{' ? '}' : open == '(' ? ')' : 0; }

// Whether a token with no quotes is one that Python or JSON would write so.
bool IsTyped(Text word) {
  const size_t first = word.find_first_not_of("+-.");
  return (first != kNone && word[first] >= '0' && word[first] <= '9' &&
          word.find_first_not_of("0123456789+-.eE") == kNone) ||
         IsOneOf(word, {"True", "False", "true", "false", "nan", "NaN"});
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
  if (kind == 'u' && code >> 10 == 0x36 &&
      Starts(text, "\\u")) {  // JSON writes a pair of surrogates.
    text.remove_prefix(2);
    if (!TakeHex(text, 4, low) || low >> 10 != 0x37) return false;
    code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
  }
  is_bytes&& kind == 'x' ? out.push_back(static_cast<char>(code)) : AppendUtf8(code, out);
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
  items.clear();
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
  items.push_back(Text(unescaped_).substr(start));
  return true;
}

// Takes items that commas or spaces part. Among words, NaN is an empty one.
bool ListReader::Tokens(bool of_words) {
  const auto is_gap = [](char c) { return c == ',' || IsSpace(c); };
  for (Text rest = body_; !rest.empty(); rest.remove_prefix(!rest.empty())) {
    if (is_gap(rest[0])) continue;
    const size_t name = Starts(rest, "np.") ? rest.find_first_not_of(kNameCharacters, 3) : kNone;
    const bool is_call = name != kNone && rest[name] == '(';  // np.int64(4)
    if (is_call) rest.remove_prefix(name + 1);
    if (!StartsQuoted(rest)) {
      size_t end = 0;
      while (end < rest.size() && !is_gap(rest[end]) && !(is_call && rest[end] == ')')) ++end;
      const Text word = rest.substr(0, end);
      const bool is_null = IsOneOf(word, {"None", "null", "NULL", "<NA>"});
      if (!end || (of_words && !is_null && !IsTyped(word) && word != "...")) return false;
      const bool is_nan = of_words && IsOneOf(word, {"nan", "NaN"});
      items.push_back(is_null ? Text() : word.substr(0, is_nan ? 0 : end));
      is_shortened_ |= word == "...";
      rest.remove_prefix(end);
    } else if (!TakeQuoted(rest)) {
      return false;
    }
    if (is_call && !Starts(rest, ")")) return false;
    rest.remove_prefix(is_call);
    if (!rest.empty() && !is_gap(rest[0])) return false;
  }
  return true;
}

Listed ListReader::Numerals(Text cell) {
  // To an accountant, (5) is minus five.
  if (!Open(cell) || (bracket_ == '(' && !body_.empty() && !Has(body_, ","))) return Listed::kNo;
  return Tokens(false) ? Listed::kYes : Listed::kUnreadable;
}

Listed ListReader::Words(Text cell, Text separator) {
  if (!Open(cell)) return Listed::kNo;
  const bool has_comma = Has(body_, ","), quoted = StartsQuoted(body_);
  is_shortened_ = false;
  if (Tokens(true)) {
    const bool is_bare = separator.empty() && body_.find_first_of("'\"") == kNone;
    if (items.size() == 1 && !has_comma && (bracket_ == '(' || is_bare)) return Listed::kNo;
    return is_shortened_ || separator.empty() ? Listed::kUnreadable : Listed::kYes;
  }
  const bool nests = Starts(body_, "[") || Starts(body_, "{") || Starts(body_, "Row(") ||
                     Starts(body_, "array(") || (Starts(body_, "(") && body_.back() == ')');
  if (bracket_ == '(') {
    return has_comma && (nests || quoted || Has(body_, ",[")) ? Listed::kUnreadable : Listed::kNo;
  }
  // In "[CLS] a [SEP]", the first bracket and the last are no pair.
  if (bracket_ != 'f' && !quoted && body_.find(CloserOf(bracket_)) < body_.find(bracket_)) {
    return Listed::kNo;
  }
  if (nests || (quoted && !(bracket_ == '{' && body_[0] == '"'))) return Listed::kUnreadable;
  // Spark and Postgres write words with no quotes, which is also how a word in brackets looks.
  if (Trim(separator) == ",") return BareWords();
  if (has_comma || bracket_ == 'f' || quoted) return Listed::kUnreadable;
  items.assign(1, body_);
  return !separator.empty() && Has(body_, separator) ? Listed::kYes : Listed::kNo;
}

Listed ListReader::BareWords() {
  items.clear();
  unescaped_.clear();
  if (bracket_ == '{' && Has(body_, " -> ")) return Listed::kUnreadable;  // Spark's map.
  for (Text rest = body_; !rest.empty();) {
    const bool quoted = bracket_ == '{' && rest[0] == '"';
    if (quoted && !TakeQuoted(rest)) return Listed::kUnreadable;
    const size_t end = std::min(rest.find(','), rest.size());
    const Text word = Trim(rest.substr(0, end));
    if (quoted ? !word.empty() : word == "...") return Listed::kUnreadable;
    if (!quoted) items.push_back(IsOneOf(word, {"null", "NULL"}) ? Text() : word);
    rest = Trim(rest.substr(std::min(end + 1, rest.size())));
  }
  return Listed::kYes;
}

}  // namespace tpuinput::cells
