// Reads a list as pandas, NumPy, Python, JSON, Spark and Postgres write one into a cell.
// tf/_read/lists.py has the same grammar as regular expressions.

#pragma once

#include "column.h"

namespace tpuinput::cells {

enum class Listed {
  kNo,          // The cell is plain text.
  kYes,         // The reader holds its items.
  kUnreadable,  // It is a list, but nested, shortened, or not as the config says.
};

std::string_view Trim(std::string_view text);

// One reader serves many cells.
class ListReader {
 public:
  // For a column of numbers, where brackets can mean nothing else. Items are not checked.
  Listed Numerals(std::string_view cell);

  // For a column of words, where "[CLS] a [SEP]" and "(no genres listed)" are no lists. With no
  // separator a cell holds one word, so any list is unreadable.
  Listed Words(std::string_view cell, std::string_view separator);

  bool IsQuoted(std::string_view item) const {
    return item.data() >= unescaped_.data() && item.data() <= unescaped_.data() + unescaped_.size();
  }

  std::vector<std::string_view> items;  // They last until the next call. A null has no data().

 private:
  bool Open(std::string_view cell);
  bool TakeQuoted(std::string_view& text);
  bool Tokens(bool of_words);
  Listed BareWords();

  std::string_view body_;  // Between the brackets.
  char bracket_ = 0;       // '[', '{' or '('; or 'f' after a name such as WrappedArray.
  bool is_shortened_ = false;
  std::string unescaped_;  // Never grows past its reserve, so views of it stay valid.
};

}  // namespace tpuinput::cells
