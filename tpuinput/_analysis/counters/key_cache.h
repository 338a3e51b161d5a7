// Remembers when each key last came.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace tpuinput {

inline constexpr uint32_t kNever = UINT32_MAX;  // The age of a key that is not remembered.

// A key takes its slot from any other with the same hash, which is then forgotten.
class KeyCache {
 public:
  KeyCache() { Grow(1024); }

  // It is meant for fewer recent keys than this.
  uint64_t capacity() const { return slots_.size() / kSlotsPerKey; }
  void Grow(uint64_t keys);  // To a capacity above `keys`.

  // Takes the next keys, and gives each one's age: its stamp less that of its last time, modulo
  // 2^32. Key i has the stamp stamp_of(i).
  template <typename StampOf>
  void FindAges(const uint32_t* keys, uint32_t count, StampOf stamp_of, uint32_t* ages);

 private:
  static constexpr uint32_t kSlotsPerKey = 2;
  static constexpr size_t kRun = 512;   // Keys whose hashes are computed together.
  static constexpr size_t kAhead = 32;  // The keys over which a slot's cache miss is hidden.
  static constexpr uint32_t kNoKey = UINT32_MAX;  // A stack's rows fit int32.

  struct Slot {
    uint32_t key, stamp;
  };

  static uint32_t Hash(uint32_t key, uint32_t shift) { return key * 0x9E3779B1u >> shift; }

  std::vector<Slot> slots_;
  uint32_t shift_ = 32;
};

inline void KeyCache::Grow(uint64_t keys) {
  std::vector<Slot> slots(uint64_t{2 * kSlotsPerKey} << (63 - __builtin_clzll(keys)), {kNoKey, 0});
  shift_ = 32 - __builtin_ctzll(slots.size());
  for (const Slot& slot : slots_) {
    if (slot.key != kNoKey) slots[Hash(slot.key, shift_)] = slot;
  }
  slots_.swap(slots);
}

// Only the exchange of slots has to go key by key. The loops around it vectorize.
template <typename StampOf>
void KeyCache::FindAges(const uint32_t* keys, uint32_t count, StampOf stamp_of, uint32_t* ages) {
  Slot* const slots = slots_.data();
  const uint32_t shift = shift_;
  uint32_t hashes[kRun + kAhead];
  Slot held[kRun];
  for (size_t first = 0, run; first < count; first += run, keys += run, ages += run) {
    run = std::min(count - first, kRun);
    const size_t known = std::min(count - first, run + kAhead);
    for (size_t i = 0; i < known; ++i) hashes[i] = Hash(keys[i], shift);
    std::fill(hashes + known, hashes + run + kAhead, 0);
    for (size_t i = 0; i < run; ++i) held[i] = {keys[i], stamp_of(first + i)};
#pragma GCC unroll 4
    for (size_t i = 0; i < run; ++i) {
      __builtin_prefetch(&slots[hashes[i + kAhead]], 1);
      std::swap(held[i], slots[hashes[i]]);
    }
    for (size_t i = 0; i < run; ++i)
      ages[i] = (stamp_of(first + i) - held[i].stamp) | (held[i].key == keys[i] ? 0 : kNever);
  }
}

}  // namespace tpuinput
