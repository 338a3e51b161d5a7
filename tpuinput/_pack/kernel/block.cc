#include "block.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

namespace tpuinput {
namespace {

constexpr size_t kSmallestBlock = 64 << 10;
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kFewBytes = 64 << 20;

struct Spare {
  char* data;
  size_t capacity;
};

// It keeps about as many bytes as are in use, so a reader that frees many blocks at once gets
// them back. When the work ends, it lets go of all but a few.
struct Cache {
  // Room for each thread's working memory, and for the results a prefetch queue lets go of.
  const size_t few_blocks = std::thread::hardware_concurrency() + 8;
  const size_t max_blocks = few_blocks + 512;
  const size_t max_bytes = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) / 16 * getpagesize();
  std::mutex mutex;
  std::vector<Spare> spares;  // Oldest first.
  size_t bytes = 0;
  std::atomic<size_t> bytes_in_use{0};

  void Trim() {
    while (spares.size() > max_blocks || bytes > max_bytes ||
           (spares.size() > few_blocks && bytes > kFewBytes + bytes_in_use)) {
      munmap(spares.front().data, spares.front().capacity);
      bytes -= spares.front().capacity;
      spares.erase(spares.begin());
    }
  }
};

// Made when the library loads, so that no fork can catch it half made. Never destroyed, because
// results can outlive static destructors.
Cache* const cache = [] {
  auto* made = new Cache;
  made->spares.reserve(made->max_blocks + 1);  // So that giving a block back cannot throw.
  const auto unlock = [] { cache->mutex.unlock(); };
  pthread_atfork([] { cache->mutex.lock(); }, unlock, unlock);
  return made;
}();

// Sizes come in four steps a doubling, so batches that differ a little share their blocks.
size_t SizeClass(size_t bytes) {
  size_t step = kSmallestBlock;
  while (step < bytes / 8) step *= 2;
  return (std::max<size_t>(bytes, 1) + step - 1) / step * step;
}

Spare TakeSpare(size_t capacity) {
  std::lock_guard<std::mutex> lock(cache->mutex);
  for (auto spare = cache->spares.end(); spare != cache->spares.begin();) {
    --spare;
    if (spare->capacity >= capacity && spare->capacity <= capacity + capacity / 2) {
      const Spare taken = *spare;
      cache->bytes -= taken.capacity;
      cache->spares.erase(spare);
      return taken;
    }
  }
  return {nullptr, capacity};
}

char* Fresh(size_t capacity, [[maybe_unused]] bool zeroed) {
  void* fresh = mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (fresh == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (capacity >= kHugePage) madvise(fresh, capacity, zeroed ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
#endif
  return static_cast<char*>(fresh);
}

}  // namespace

Block::Block(size_t bytes, bool zeroed) : reusable_(!zeroed) {
  if (bytes > size_t{1} << 46) throw std::bad_alloc();
  const Spare spare = zeroed ? Spare{nullptr, SizeClass(bytes)} : TakeSpare(SizeClass(bytes));
  data_ = spare.data;
  capacity_ = spare.capacity;
  if (data_ == nullptr) data_ = Fresh(capacity_, zeroed);
  if (reusable_) cache->bytes_in_use += capacity_;
}

Block::~Block() {
  if (reusable_) cache->bytes_in_use -= capacity_;
  if (!reusable_ || capacity_ > cache->max_bytes) {
    munmap(data_, capacity_);
    return;
  }
  std::lock_guard<std::mutex> lock(cache->mutex);
  cache->spares.push_back({data_, capacity_});
  cache->bytes += capacity_;
  cache->Trim();
}

Reservation::Reservation(size_t bytes) : bytes_(bytes) { cache->bytes_in_use += bytes; }

Reservation::~Reservation() {
  std::lock_guard<std::mutex> lock(cache->mutex);
  cache->bytes_in_use -= bytes_;
  cache->Trim();
}

}  // namespace tpuinput
