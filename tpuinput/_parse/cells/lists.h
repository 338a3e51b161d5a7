// Reads a list as pandas, NumPy, Python, JSON, Spark and Postgres write one into a cell.

#ifndef TPUINPUT_PARSE_CELLS_LISTS_H_
#define TPUINPUT_PARSE_CELLS_LISTS_H_

#include <string>
#include <string_view>
#include <vector>

namespace tpuinput::cells {

enum class Listed {
  kNo,          // The cell is plain text.
  kYes,         // The reader holds its items.
  kUnreadable,  // It is a list, but nested, shortened, with a null, or not as the config says.
};

std::string_view Trim(std::string_view text);

// One reader serves many cells. Its items last until the next call.
class ListReader {
 public:
  // For a column of numbers, where brackets can mean nothing else. Items are not checked.
  Listed Numerals(std::string_view cell, std::string_view separator);

  // For a column of words, where "[CLS] a [SEP]" and "(no genres listed)" are no lists. With no
  // separator a cell holds one word, so any list is unreadable.
  Listed Words(std::string_view cell, std::string_view separator);

  const std::vector<std::string_view>& items() const { return items_; }

 private:
  bool Open(std::string_view cell);
  bool TakeQuoted(std::string_view& text);
  bool Tokens(std::string_view separator);
  Listed BareWords(std::string_view separator);

  std::string_view body_;  // Between the brackets.
  char bracket_ = 0;       // '[', '{' or '('; or 'f' after a name such as WrappedArray.
  std::vector<std::string_view> items_, bare_;
  std::string unescaped_;  // Never grows past its reserve, so views of it stay valid.
};

}  // namespace tpuinput::cells

#endif  // TPUINPUT_PARSE_CELLS_LISTS_H_
