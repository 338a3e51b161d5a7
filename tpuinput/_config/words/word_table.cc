#include "word_table.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <stdexcept>

namespace tpuinput::cells {
namespace {

constexpr int64_t kRun = 32;  // Words whose slots are fetched together.
constexpr size_t kCachedBytes = 1 << 20;
constexpr uint32_t kLong = ~uint32_t{0};
constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;

// The first 8 bytes, little-endian, with zeros after a shorter word.
uint64_t Head(const Column& words, std::string_view word) {
  uint64_t head = 0;
  if (words.data.data() + words.data.size() - word.data() < 8) {
    if (!word.empty()) std::memcpy(&head, word.data(), word.size());
    return head;
  }
  std::memcpy(&head, word.data(), 8);
  return word.size() < 8 ? head & ((uint64_t{1} << 8 * word.size()) - 1) : head;
}

}  // namespace

size_t WordTable::Start(const Slot& slot) const {
  const uint64_t mixed = (slot.key + slot.rest * (kOdd >> 7 | 1)) * kOdd;
  return (mixed ^ mixed >> 29) * kOdd >> shift_;
}

// Calls `visit(i, word, slot for it, place)`, where the place is the word's or an empty one.
template <typename Visit>
void WordTable::ForEachPlace(const Column& words, int64_t first, int64_t count, Visit visit) const {
  Slot wanted[kRun];
  size_t starts[kRun];
  bool has_long = false;
  for (int64_t i = 0; i < count; ++i) {
    const std::string_view word = words.at(first + i);
    if (const uint32_t size = word.size(); word.size() <= 11) {
      const uint64_t next = Head(words, word.substr(std::min(size, 8u)));
      wanted[i] = {Head(words, word), static_cast<uint32_t>(next) | size << 24};
    } else {
      wanted[i] = {std::hash<std::string_view>()(word), kLong};
      has_long = true;
    }
    __builtin_prefetch(&slots_[starts[i] = Start(wanted[i])]);
  }
  if (has_long && data.size() > kCachedBytes) {
    // A long word is compared with its stored bytes, which take two more fetches to reach.
    int32_t likely[kRun];
    for (int64_t i = 0; i < count; ++i) {
      size_t place = starts[i];
      while (slots_[place].number >= 0 && slots_[place].key != wanted[i].key)
        place = (place + 1) & (slots_.size() - 1);
      __builtin_prefetch(&offsets[likely[i] = std::max(slots_[place].number, 0)]);
    }
    for (int64_t i = 0; i < count; ++i) __builtin_prefetch(data.data() + offsets[likely[i]]);
  }
  for (int64_t i = 0; i < count; ++i) {
    const std::string_view word = words.at(first + i);
    size_t place = starts[i];
    for (;; place = (place + 1) & (slots_.size() - 1)) {
      const Slot& slot = slots_[place];
      if (slot.number < 0) break;
      if (slot.key != wanted[i].key || slot.rest != wanted[i].rest) continue;
      if (slot.rest != kLong) break;
      const int64_t* cut = &offsets[slot.number];
      if (word == std::string_view(data.data() + cut[0], cut[1] - cut[0])) break;
    }
    visit(first + i, word, wanted[i], place);
  }
}

void WordTable::MakeRoom(int64_t more) {
  if (size() + more > INT32_MAX) throw std::length_error("There are over 2^31 distinct words.");
  // A small table is kept emptier, since a probe that goes on is a mispredicted branch.
  const int64_t room = static_cast<int64_t>(slots_.size());
  if (size() + more <= (room < 1 << 16 ? room / 4 : room / 10 * 7)) return;
  const int growth = room < 1 << 15 ? 2 : 1;
  std::vector<Slot> old(slots_.size() << growth);
  old.swap(slots_);
  shift_ -= growth;
  for (const Slot& slot : old) {
    if (slot.number < 0) continue;
    size_t place = Start(slot);
    while (slots_[place].number >= 0) place = (place + 1) & (slots_.size() - 1);
    slots_[place] = slot;
  }
}

void WordTable::Add(const Column& words, int32_t* numbers) {
  for (int64_t first = 0; first < words.num_cells; first += kRun) {
    MakeRoom(kRun);
    const auto add = [&](int64_t i, std::string_view word, Slot slot, size_t place) {
      if (slots_[place].number < 0) {
        slot.number = static_cast<int32_t>(size());
        slots_[place] = slot;
        data.insert(data.end(), word.begin(), word.end());
        offsets.push_back(static_cast<int64_t>(data.size()));
      }
      numbers[i] = slots_[place].number;
    };
    ForEachPlace(words, first, std::min(kRun, words.num_cells - first), add);
  }
}

void WordTable::Find(const Column& words, int32_t* numbers) const {
  for (int64_t first = 0; first < words.num_cells; first += kRun) {
    ForEachPlace(words, first, std::min(kRun, words.num_cells - first),
                 [&](int64_t i, auto, auto, size_t place) { numbers[i] = slots_[place].number; });
  }
}

}  // namespace tpuinput::cells
