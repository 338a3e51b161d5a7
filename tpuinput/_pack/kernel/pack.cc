// Shares a batch's tasks among threads, and gathers what they find.
#include "pack.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "loops.h"
#include "schedule.h"
#include "task.h"
#include "thread_pool.h"
#include "validate.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace tpuinput {
namespace {

// Words. An output this large would only push the sort's data out of the cache.
constexpr uint64_t kStreamFrom = 1 << 19;
constexpr int64_t kUnknown = -1;

struct Outcome {
  Status status = Status::kOk;
  Stats stats;
  std::atomic<int64_t> size{kUnknown};  // In the buffers. Those who write after it wait for this.
};

void Accumulate(const Stats& part, Stats& total) {
  for (auto field : {&Stats::max_ids, &Stats::max_unique_ids, &Stats::max_padded_total,
                     &Stats::bucket_ids, &Stats::bucket_unique_ids}) {
    total.*field = std::max(total.*field, part.*field);
  }
  for (auto field :
       {&Stats::invalid_ids, &Stats::truncated_ids, &Stats::over_limits, &Stats::over_buffer}) {
    total.*field += part.*field;
  }
}

const Loops& LoopsOf(Path widest) {
  const Loops* const paths[] = {PortableLoops(), Avx2Loops(), Avx512Loops()};
  return *paths[static_cast<int>(std::min(widest, WidestPath()))];
}

class Call {
 public:
  Call(const Setup& setup, const Request& request, const std::vector<StackWork>& work,
       const Schedule& schedule, Result& result)
      : setup_(setup),
        request_(request),
        work_(work),
        schedule_(schedule),
        result_(result),
        loops_(LoopsOf(request.path)),
        outcomes_(schedule.first_task.back()) {}

  void RunTasks(const Scratch& scratch) {
    MinibatchEnds max_ends;
    max_ends.fill(kNumBuckets);
    const std::vector<Turn>& turns = schedule_.turns;
    for (size_t next; (next = next_.fetch_add(1, std::memory_order_relaxed)) < turns.size();) {
      const Turn& turn = turns[next];
      for (uint32_t task = turn.first; task < turn.end; ++task) {
        RunTask(turn.stack, task, scratch, max_ends);
      }
    }
#if defined(__x86_64__)
    _mm_sfence();  // Streamed stores are not ordered by the locks that end the call.
#endif
    std::lock_guard<std::mutex> lock(mutex_);
    for (uint32_t b = 0; b < kNumBuckets; ++b)
      result_.max_ends[b] = std::min(result_.max_ends[b], max_ends[b]);
  }

  void Gather() {
    const uint32_t sparsecores = setup_.cores * setup_.sparsecores_per_core;
    Outcome* outcome = outcomes_.data();
    for (uint32_t stack = 0; stack < work_.size(); ++stack) {
      for (uint32_t sparsecore = 0; sparsecore < sparsecores; ++sparsecore) {
        uint64_t padded_total = 0;
        for (uint32_t part = 0; part < schedule_.parts[stack]; ++part, ++outcome) {
          if (outcome->status != Status::kOk) {
            result_.status = outcome->status;
            result_.stack = stack;
            return;
          }
          Stats& stats = outcome->stats;
          stats.max_padded_total = padded_total += stats.max_padded_total;
          if (part > 0) stats.invalid_ids = stats.truncated_ids = 0;  // Each part counts them all.
          Accumulate(stats, result_.stats[stack]);
        }
        if (request_.loads != nullptr) {
          request_.loads->padded_totals[size_t{stack} * sparsecores + sparsecore] =
              std::min<uint64_t>(padded_total, kInt32Max);
        }
      }
    }
  }

 private:
  void RunTask(size_t stack, uint32_t number, const Scratch& scratch, MinibatchEnds& max_ends) {
    const uint32_t parts = schedule_.parts[stack], per_core = setup_.sparsecores_per_core;
    const uint32_t sparsecore = number / parts, part = number % parts;
    const Owners owners = {part * setup_.num_shards / parts,
                           (part + 1) * setup_.num_shards / parts};
    Outcome& outcome = outcomes_[schedule_.first_task[stack] + number];
    Destination to{};
    if (request_.output != nullptr) {
      to = DestinationOf(*work_[stack].stack, sparsecore);
      to.first_pointer = owners.first;
      if (part + 1 < parts) to.end_pointer = owners.end;
      // A store that missed the cache would hold up all the streamed ones behind it.
      for (uint32_t i = to.first_pointer; i < to.end_pointer; i += 16)
        __builtin_prefetch(to.row_pointers + i, 1);
    }
    Task task(setup_, request_, work_[stack], loops_, scratch, owners);
    outcome.status = task.Build(sparsecore, outcome.stats);
    const bool built = outcome.status == Status::kOk, last = part + 1 == parts;
    if (built && request_.loads != nullptr) {
      const size_t core = stack * setup_.cores + sparsecore / per_core;
      std::lock_guard<std::mutex> lock(load_locks_[core % std::size(load_locks_)].mutex);
      task.AddLoads(*request_.loads, core * setup_.num_shards);
    }
    const uint64_t size = built ? task.Fit(outcome.stats, max_ends) : 0;
    if (request_.output == nullptr) return;

    const uint32_t sharing = parts * (setup_.contiguous ? per_core : 1);
    const uint64_t start = sharing > 1 ? TakePlace(outcome, number % sharing, size) : 0;
    if (!built) return;
    const uint32_t end = task.Write(to, std::min<uint64_t>(start, to.capacity), outcome.stats);
    if (request_.fill_tails && last) FillTails(to, sparsecore % per_core, end);
  }

  // Returns the sizes of the tasks before this one in the same buffers. Tasks are taken in order,
  // so those are running or done, and none waits for anything before it knows its size.
  uint64_t TakePlace(Outcome& outcome, uint32_t earlier, uint64_t size) {
    outcome.size = size;
    if (waiting_ != 0) {
      std::lock_guard<std::mutex> lock(mutex_);
      sized_.notify_all();
    }
    uint64_t start = 0;
    for (const Outcome* other = &outcome - earlier; other != &outcome; start += other++->size) {
      if (SpinUntil([&] { return other->size != kUnknown; })) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      ++waiting_;
      sized_.wait(lock, [&] { return other->size != kUnknown; });
      --waiting_;
    }
    return start;
  }

  Destination DestinationOf(const Stack& stack, uint32_t sparsecore) const {
    const uint64_t core = sparsecore / setup_.sparsecores_per_core;
    const uint64_t place = sparsecore % setup_.sparsecores_per_core;
    const uint32_t slice = stack.buffer_size / setup_.sparsecores_per_core;
    const auto start = [&](uint64_t size) {
      return core * (setup_.core_stride ? setup_.core_stride : size);
    };
    const uint64_t entry = start(stack.buffer_size) + (setup_.contiguous ? 0 : place * slice);
    const uint64_t pointer = start(PointersPerCore(setup_)) + place * PointersPerSparseCore();
    int32_t* output = request_.output;
    return {output + stack.row_pointers_at + pointer,
            output + stack.embedding_ids_at + entry,
            output + stack.sample_ids_at + entry,
            reinterpret_cast<float*>(output + stack.gains_at + entry),
            0,
            PointersPerSegment(setup_),
            setup_.contiguous ? stack.buffer_size : slice,
            request_.output_size >= kStreamFrom,
            setup_.gap_gain};
  }

  uint64_t PointersPerSparseCore() const {
    return uint64_t{PointersPerSegment(setup_)} *
           (request_.cuts ? NumMinibatches(request_.cuts) : 1);
  }

  void FillTails(const Destination& to, uint32_t place, uint32_t end) const {
    if (setup_.contiguous) {
      if (place + 1 < setup_.sparsecores_per_core) return;
      const uint64_t used = setup_.sparsecores_per_core * PointersPerSparseCore();
      std::fill_n(to.row_pointers + PointersPerSparseCore(), PointersPerCore(setup_) - used, end);
    }
    loops_.fill_gap(to, end);
  }

  struct alignas(64) Lock {
    std::mutex mutex;
  };

  const Setup& setup_;
  const Request& request_;
  const std::vector<StackWork>& work_;
  const Schedule& schedule_;
  Result& result_;
  const Loops& loops_;
  std::vector<Outcome> outcomes_;  // By task.
  alignas(64) std::atomic<size_t> next_{0};
  alignas(64) std::atomic<uint32_t> waiting_{0};
  std::mutex mutex_;  // For max_ends, and to wait for a size.
  std::condition_variable sized_;
  Lock load_locks_[16];
};

}  // namespace

Result Pack(const Setup& setup, const Request& request) {
  Result result;
  result.max_ends.fill(kNumBuckets);
  result.stats.resize(setup.stacks.size());
  if (!IsSound(setup, request)) {
    result.status = Status::kBadSetup;
    return result;
  }
  std::vector<StackWork> work(setup.stacks.size());
  ScratchSize size;
  uint64_t effort = request.output_size / 16;  // In ids: filling is quicker than sorting.
  for (uint32_t stack = 0; stack < work.size(); ++stack) {
    result.status = Prepare(setup, request, setup.stacks[stack], work[stack], size);
    if (result.status != Status::kOk) {
      result.stack = stack;
      return result;
    }
    effort += work[stack].ids;
  }

  const uint32_t most_threads =
      ThreadsFor(std::min(effort / request.ids_per_thread, request.memory_limit / size.Bytes()),
                 request.num_threads);
  const Schedule schedule = ScheduleOf(setup, request, work, most_threads);
  const uint32_t num_threads = std::clamp<size_t>(schedule.turns.size(), 1, most_threads);
  // Allocated here, so that no thread can fail.
  std::vector<std::unique_ptr<Scratch>> scratch(num_threads);
  for (auto& each : scratch) each = std::make_unique<Scratch>(size);
  Call call(setup, request, work, schedule, result);
  RunOnThreads(num_threads, [&](uint32_t thread) { call.RunTasks(*scratch[thread]); });
  call.Gather();
  return result;
}

Path WidestPath() {
  return Avx512Loops() ? Path::kAvx512 : Avx2Loops() ? Path::kAvx2 : Path::kPortable;
}

}  // namespace tpuinput
