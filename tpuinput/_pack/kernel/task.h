// One stack on one SparseCore, from its ids to its part of the buffers.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "collect.h"
#include "loops.h"
#include "overflow.h"
#include "pack.h"
#include "scratch.h"

namespace tpuinput {

// What all tasks of one stack share in one call.
struct StackWork {
  const Stack* stack;
  KeyFormat format;
  std::vector<Group> groups;
  GainRule gains;
  std::vector<Slice> slices;  // [SparseCore, feature]
  uint64_t ids = 0;
};

// The owners whose partitions a task makes.
struct Owners {
  uint32_t first, end;
};

class Task {
 public:
  Task(const Setup& setup, const Request& request, const StackWork& work, const Loops& loops,
       const Scratch& scratch, Owners owners)
      : setup_(setup),
        request_(request),
        work_(work),
        loops_(loops),
        scratch_(scratch),
        owners_(owners) {}

  // Makes the entries and runs of one of the host's SparseCores.
  Status Build(uint32_t sparsecore, Stats& stats);
  // Adds the runs to the core's loads, which start at `first`. Call it before Fit.
  void AddLoads(const Loads& loads, size_t first) const;
  // Measures the runs and deals with those that overflow. Returns the padded size of what is left.
  uint64_t Fit(Stats& stats, MinibatchEnds& max_ends);
  // Writes every minibatch from `position` on, and returns the padded end.
  uint32_t Write(Destination to, uint32_t position, Stats& stats) const;

 private:
  // `slices` are the SparseCore's, by feature.
  Sorting SortingOf(const Group& group, const Slice* slices, uint32_t count) const;
  bool SortUnread(const Group& group, const Slice* slices, Run* runs, Stats& stats, Sorted& sorted);
  Status SortCleaned(const Group& group, const Slice* slices, Run* runs, Stats& stats,
                     Sorted& sorted);
  Partitions PartitionsOf(uint32_t minibatch) const;
  Entries OtherEntries() const;
  void MakeEntriesPlain();
  void SplitIntoMinibatches();

  const Setup& setup_;
  const Request& request_;
  const StackWork& work_;
  const Loops& loops_;
  const Scratch& scratch_;
  const Owners owners_;

  Entries entries_{};
  uint32_t num_entries_ = 0;
  const Piece* pieces_ = nullptr;  // While the entries lie group by group.
  uint32_t num_minibatches_ = 1;
  std::array<uint32_t, kNumBuckets + 1> first_run_;  // Of each minibatch, then the total.
};

inline uint32_t NumMinibatches(uint64_t cuts) { return __builtin_popcountll(cuts) + 1; }

}  // namespace tpuinput
