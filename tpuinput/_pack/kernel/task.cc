#include "task.h"

#include <algorithm>
#include <numeric>

namespace tpuinput {

Sorting Task::SortingOf(const Group& group, const Slice* slices, uint32_t count) const {
  const Feature& first = work_.stack->features[group.features.front()];
  const Feature& last = work_.stack->features[group.features.back()];
  const uint32_t last_samples =
      slices[group.features.back()].rows * (last.sequence ? last.max_length : 1);
  const GainRule& gains = work_.gains;
  Sorting sorting;
  sorting.count = count;
  sorting.key_bits = group.format.key_bits;
  sorting.local_bits = group.format.local_bits;
  sorting.first_entry = num_entries_;
  sorting.first_sample = first.sample_offset;
  sorting.low_bits = BitWidth(last.sample_offset + last_samples - 1 - first.sample_offset);
  if (gains.weighted) {
    sorting.pairs = scratch_.pairs;
    sorting.low_bits = std::max(sorting.low_bits, BitWidth(std::max(count, 1u) - 1));
  } else {
    sorting.first_low = first.sample_offset;
    if (!gains.per_sample) sorting.scale = gains.scale;
  }
  if (gains.per_sample) sorting.scales = scratch_.scales;
  return sorting;
}

// Lets the sort read the ids where they are. Returns false, with nothing done, if it cannot.
bool Task::SortUnread(const Group& group, const Slice* slices, Run* runs, Stats& stats,
                      Sorted& sorted) {
  if (owners_.end - owners_.first < setup_.num_shards) return false;
  const Entries at = entries_.From(num_entries_);
  Collector collector(loops_, scratch_, work_.gains, request_.mask, stats, at);
  Source* source = scratch_.sources;
  for (const uint32_t place : group.features) {
    const Feature& feature = work_.stack->features[place];
    const Input& input = request_.inputs[feature.input];
    if (!collector.AddUnread(group, feature, input, slices[place], *source++)) return false;
  }
  Sorting sorting = SortingOf(group, slices, collector.count());
  if (!FitsOnePass(sorting)) return false;
  sorting.sources = scratch_.sources;
  sorting.num_sources = group.features.size();
  sorted = loops_.sort_and_merge(sorting, scratch_, at, runs);
  return sorted.clean;
}

Status Task::SortCleaned(const Group& group, const Slice* slices, Run* runs, Stats& stats,
                         Sorted& sorted) {
  const Entries at = entries_.From(num_entries_);
  Collector collector(loops_, scratch_, work_.gains, request_.mask, stats, at);
  for (const uint32_t place : group.features) {
    const Feature& feature = work_.stack->features[place];
    const Status status =
        collector.Add(group, feature, request_.inputs[feature.input], slices[place]);
    if (status != Status::kOk) return status;
  }
  Sorting sorting = SortingOf(group, slices, collector.count());
  if (work_.gains.weighted) std::iota(at.samples, at.samples + sorting.count, 0u);
  if (owners_.end - owners_.first < setup_.num_shards) {
    const uint32_t last = (owners_.end << group.format.local_bits) - 1;
    sorting.first_key = owners_.first << group.format.local_bits;
    sorting.key_bits = std::min(sorting.key_bits, BitWidth(last - sorting.first_key));
    sorting.count = loops_.keep_keys(at.keys, at.samples, sorting.count, sorting.first_key, last);
  }
  sorted = loops_.sort_and_merge(sorting, scratch_, at, runs);
  return Status::kOk;
}

Entries Task::OtherEntries() const {
  const bool first = entries_.keys == scratch_.entries.keys;
  Entries other = first ? scratch_.other_entries : scratch_.entries;
  if (!setup_.drop) other.counts = nullptr;
  return other;
}

Status Task::Build(uint32_t sparsecore, Stats& stats) {
  entries_ = scratch_.entries;
  if (!setup_.drop) entries_.counts = nullptr;
  const Slice* const slices = &work_.slices[sparsecore * work_.stack->features.size()];
  const size_t num_groups = work_.groups.size();
  Run* const runs = num_groups > 1 ? scratch_.group_runs : scratch_.runs;
  uint32_t num_runs = 0;
  bool finite = true;
  for (size_t g = 0; g < num_groups; ++g) {
    const Group& group = work_.groups[g];
    Sorted sorted;
    if (!SortUnread(group, slices, runs + num_runs, stats, sorted)) {
      const Status status = SortCleaned(group, slices, runs + num_runs, stats, sorted);
      if (status != Status::kOk) return status;
    }
    finite &= sorted.finite;
    num_entries_ += sorted.entries;
    scratch_.formats[g] = sorted.format;
    scratch_.formats[g].first_row = group.row_offset;
    scratch_.group_cursors[2 * g] = num_runs;
    scratch_.group_cursors[2 * g + 1] = num_runs += sorted.runs;
  }
  if (!finite) return Status::kBadGain;
  if (num_groups > 1) {
    num_runs = ListPieces(num_groups, setup_.num_shards, runs, scratch_.group_cursors,
                          scratch_.pieces, scratch_.runs);
    pieces_ = scratch_.pieces;
  }
  first_run_[0] = 0;
  first_run_[1] = num_runs;
  if (request_.cuts != 0) SplitIntoMinibatches();
  return Status::kOk;
}

Partitions Task::PartitionsOf(uint32_t minibatch) const {
  const Run* const runs = scratch_.runs + first_run_[minibatch];
  const uint32_t count = first_run_[minibatch + 1] - first_run_[minibatch];
  const uint32_t size =
      count == 0 ? 0 : runs[count - 1].begin + runs[count - 1].size - runs[0].begin;
  return {entries_, size, scratch_.formats, pieces_, runs, count};
}

// All that overflow.h does needs the entries plain, and in the order of the buffers.
void Task::MakeEntriesPlain() {
  if (pieces_ == nullptr && !scratch_.formats[0].packed) return;
  const Entries joined = OtherEntries();
  JoinPieces(PartitionsOf(0), work_.format.local_bits, joined);
  entries_ = joined;
  pieces_ = nullptr;
  scratch_.formats[0] = PlainFormat(work_.format.local_bits);
}

void Task::SplitIntoMinibatches() {
  MakeEntriesPlain();
  const uint32_t local_bits = work_.format.local_bits;
  const Entries grouped = OtherEntries();
  const auto ends = GroupByMinibatch(entries_, num_entries_, local_bits, request_.cuts, grouped);
  entries_ = grouped;
  num_minibatches_ = NumMinibatches(request_.cuts);
  for (uint32_t i = 0, begin = 0; i < num_minibatches_; begin = ends[i++]) {
    Run* const runs = scratch_.runs + first_run_[i];
    first_run_[i + 1] =
        first_run_[i] + loops_.find_runs(entries_.keys, begin, ends[i], local_bits, scratch_, runs);
  }
}

void Task::AddLoads(const Loads& loads, size_t first) const {
  uint32_t *const ids = loads.max_ids + first, *const unique = loads.max_unique_ids + first;
  uint32_t* const entries = loads.entries + first;
  const Run* const end = scratch_.runs + first_run_[num_minibatches_];
  for (const Run* next = scratch_.runs; next != end;) {
    const Run run = *next++;
    ids[run.owner] = std::max(ids[run.owner], run.size);
    unique[run.owner] = std::max(unique[run.owner], run.unique);
    entries[run.owner] += run.size;
  }
}

uint64_t Task::Fit(Stats& stats, MinibatchEnds& max_ends) {
  const Stack& stack = *work_.stack;
  Run* const begin = scratch_.runs;
  Run* const end = begin + first_run_[num_minibatches_];
  Run largest = {};
  uint64_t padded = 0;
  for (const Run* run = begin; run != end; ++run) {
    largest.size = std::max(largest.size, run->size);
    largest.unique = std::max(largest.unique, run->unique);
    padded += Padded(run->size);
  }
  stats.max_ids = largest.size;
  stats.max_unique_ids = largest.unique;
  stats.max_padded_total = padded;
  if (!Overflows(largest, stack) || !(request_.find_max_ends || setup_.drop)) return padded;

  MakeEntriesPlain();
  for (Run* run = begin; run != end; ++run) {
    if (!Overflows(*run, stack)) continue;
    if (request_.find_max_ends)
      LimitMinibatchEnds(entries_, *run, stack, work_.format.local_bits, max_ends, stats);
    if (setup_.drop) {
      padded -= Padded(run->size);
      stats.over_limits += CutToLimits(entries_, stack, *run);
      padded += Padded(run->size);
    }
  }
  return padded;
}

uint32_t Task::Write(Destination to, uint32_t position, Stats& stats) const {
  const uint64_t room = to.capacity - position;
  for (uint32_t minibatch = 0; minibatch < num_minibatches_; ++minibatch) {
    position = loops_.write(PartitionsOf(minibatch), scratch_, to, position);
    to.row_pointers += to.end_pointer;  // A task of several minibatches has all the owners.
  }
  if (position == to.capacity) {
    uint64_t left = room;
    for (uint32_t i = 0; i < first_run_[num_minibatches_]; ++i) {
      const uint64_t size = scratch_.runs[i].size;
      stats.over_buffer += size - std::min(size, left);
      left -= std::min(Padded(size), left);
    }
  }
  return position;
}

}  // namespace tpuinput
