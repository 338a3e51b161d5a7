#include "scratch.h"

#include <initializer_list>

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>  // Its macros do nothing in a plain build.
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace tpuinput {
namespace {

constexpr size_t kCacheLine = 64;

// Each array ends in a spare cache line, which AddressSanitizer watches. An odd number of lines
// also keeps equal places of different arrays out of the same cache set.
template <typename T>
size_t Span(size_t count) {
  return (((count + kSlack) * sizeof(T) / kCacheLine + 2) | 1) * kCacheLine;
}

constexpr size_t kNumCounters = 1 << kMaxDigitBits;

}  // namespace

size_t ScratchSize::Bytes() const {
  return 3 * Span<uint32_t>(ids) + 8 * Span<uint32_t>(kEntriesLead + ids) +
         Span<float>(weighted_ids) + Span<Weighted>(weighted_ids) + Span<float>(scales) +
         2 * Span<Run>(runs) + Span<uint32_t>(kNumCounters) + Span<uint32_t>(2 * groups) +
         Span<Piece>(runs) + Span<EntryFormat>(groups) + Span<Source>(features);
}

template <typename T>
T* Scratch::Carve(size_t count) {
  T* array = reinterpret_cast<T*>(block_.data() + used_);
  used_ += Span<T>(count);
  ASAN_POISON_MEMORY_REGION(array + count + kSlack, kCacheLine);
  return array;
}

// What most batches use comes first. The rest is seldom touched, and then takes no memory.
Scratch::Scratch(const ScratchSize& size) : block_(size.Bytes()) {
  runs = Carve<Run>(size.runs);
  group_runs = Carve<Run>(size.runs);
  group_cursors = Carve<uint32_t>(2 * size.groups);
  pieces = Carve<Piece>(size.runs);
  formats = Carve<EntryFormat>(size.groups);
  sources = Carve<Source>(size.features);
  counters = Carve<uint32_t>(kNumCounters);
  weights = Carve<float>(size.weighted_ids);
  pairs = Carve<Weighted>(size.weighted_ids);
  scales = Carve<float>(size.scales);
  for (uint32_t*& array : spare) array = Carve<uint32_t>(size.ids);
  const auto column = [&] { return Carve<uint32_t>(kEntriesLead + size.ids) + kEntriesLead; };
  for (Entries* copy : {&entries, &other_entries}) {
    copy->keys = column();
    copy->gains = reinterpret_cast<float*>(column());
    copy->samples = column();
  }
  entries.counts = column();
  other_entries.counts = column();
}

Scratch::~Scratch() { ASAN_UNPOISON_MEMORY_REGION(block_.data(), used_); }

}  // namespace tpuinput
