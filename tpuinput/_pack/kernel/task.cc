#include "task.h"

#include <algorithm>

namespace tpuinput {

Sorting Task::SortingOf(const Group& group, const Entries& at, uint32_t count) const {
  const GainRule& gains = work_.gains;
  Sorting sorting = {count, group.format.key_bits, 0, 1, nullptr};
  if (gains.weighted) {
    loops_.pair_up(at.samples, scratch_.weights, count, scratch_.pairs);
    sorting.pairs = scratch_.pairs;
  } else if (!gains.per_sample) {
    sorting.scale = gains.scale;
  }
  if (owners_.end - owners_.first < setup_.num_shards) {
    const uint32_t last = (owners_.end << group.format.local_bits) - 1;
    sorting.first_key = owners_.first << group.format.local_bits;
    sorting.key_bits = std::min(sorting.key_bits, BitWidth(last - sorting.first_key));
    sorting.count = loops_.keep_keys(at.keys, at.samples, count, sorting.first_key, last);
  }
  return sorting;
}

// Appends the group's entries, with keys in its own format.
Status Task::AddGroup(const Group& group, uint32_t sparsecore, Stats& stats) {
  const std::vector<Feature>& features = work_.stack->features;
  const Slice* slices = &work_.slices[sparsecore * features.size()];
  const GainRule& gains = work_.gains;
  const Entries at = entries_.From(num_entries_);
  Collector collector(loops_, scratch_, gains, request_.mask, stats, at);
  for (const uint32_t place : group.features) {
    const Feature& feature = features[place];
    const Status status =
        collector.Add(group, feature, request_.inputs[feature.input], slices[place]);
    if (status != Status::kOk) return status;
  }
  num_entries_ += loops_.sort_and_merge(SortingOf(group, at, collector.count()), scratch_, at);
  return Status::kOk;
}

uint32_t Task::FindRuns(uint32_t begin, uint32_t end, uint32_t local_bits, Run* runs) const {
  const uint32_t count =
      loops_.find_runs(entries_.keys + begin, end - begin, local_bits, scratch_, runs);
  for (uint32_t i = 0; begin != 0 && i < count; ++i) runs[i].begin += begin;
  return count;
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
  const size_t num_groups = work_.groups.size();
  Run* const runs = num_groups > 1 ? scratch_.group_runs : scratch_.runs;
  uint32_t num_runs = 0;
  for (size_t g = 0; g < num_groups; ++g) {
    const Group& group = work_.groups[g];
    const uint32_t begin = num_entries_;
    if (const Status status = AddGroup(group, sparsecore, stats); status != Status::kOk) {
      return status;
    }
    scratch_.group_cursors[2 * g] = num_runs;
    num_runs += FindRuns(begin, num_entries_, group.format.local_bits, runs + num_runs);
    scratch_.group_cursors[2 * g + 1] = num_runs;
  }
  const GainRule& gains = work_.gains;
  if (gains.per_sample) loops_.scale_gains(entries_, num_entries_, scratch_.scales, gains.weighted);
  if (gains.weighted && !loops_.all_finite(entries_.gains, num_entries_)) return Status::kBadGain;
  if (num_groups > 1) {
    const Entries joined = OtherEntries();
    num_runs = JoinGroups(work_.groups, work_.format, entries_, runs, scratch_.group_cursors,
                          joined, scratch_.runs);
    entries_ = joined;
  }
  first_run_[0] = 0;
  first_run_[1] = num_runs;
  if (request_.cuts != 0) SplitIntoMinibatches();
  return Status::kOk;
}

void Task::SplitIntoMinibatches() {
  const uint32_t local_bits = work_.format.local_bits;
  const Entries grouped = OtherEntries();
  const auto ends = GroupByMinibatch(entries_, num_entries_, local_bits, request_.cuts, grouped);
  entries_ = grouped;
  num_minibatches_ = NumMinibatches(request_.cuts);
  for (uint32_t i = 0, begin = 0; i < num_minibatches_; begin = ends[i++]) {
    Run* const runs = scratch_.runs + first_run_[i];
    first_run_[i + 1] = first_run_[i] + FindRuns(begin, ends[i], local_bits, runs);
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
  if (!Overflows(largest, stack)) return padded;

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
    const uint32_t first = first_run_[minibatch];
    position = loops_.write(entries_, scratch_.runs + first, first_run_[minibatch + 1] - first,
                            work_.format.local_bits, scratch_, to, position);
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
