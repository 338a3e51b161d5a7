// Words the op's errors. The sentences come from Python, where each rule has its one wording, with
// blanks for the numbers.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "core_blocks.h"
#include "pack.h"

namespace tpuinput {

class Refusals {
 public:
  // `pairs` has a key and then its sentence, for each. A key is a word, and for a feature's or a
  // stack's sentence, its number. A blank is "\x1f" and the digit of what fills it.
  explicit Refusals(const std::vector<std::string>& pairs);

  std::string WrongRows(uint32_t input, int64_t rows) const;
  std::string Explain(const Setup& setup, const Request& request, const Step& step,
                      bool split) const;

 private:
  std::string Say(const std::string& key, const std::vector<std::string>& fillings = {}) const;
  std::string BadValue(const Setup& setup, const Request& request) const;
  std::string Overflow(const Setup& setup, const Step& step, bool split) const;

  std::unordered_map<std::string, std::string> sentences_;
};

}  // namespace tpuinput
