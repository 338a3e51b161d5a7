// A stack's features in groups that are sorted apart.
//
// Stacked tables hold disjoint rows, so each can be sorted alone, on fewer bits and in less of the
// cache, and their partitions joined afterwards. That pays unless the pieces are tiny.
#pragma once

#include <cstdint>
#include <vector>

#include "pack.h"
#include "scratch.h"

namespace tpuinput {

struct Group {
  std::vector<uint32_t> features;  // Places in Stack::features, rising.
  uint32_t row_offset;             // The group's keys count local rows from here.
  KeyFormat format;
};

// All the features as one group. Its format is the stack's own; `key_bits` may pass 31.
Group WholeStack(const Stack& stack, uint32_t num_shards);

// One group a table by rising rows where that pays, or else `whole` alone.
std::vector<Group> ChooseGroups(const Stack& stack, const Group& whole, uint64_t ids_per_task);

// Joins the groups' entries into one order in the stack's format, and returns the number of its
// runs. Group g has the runs from cursors[2 * g] to cursors[2 * g + 1].
uint32_t JoinGroups(const std::vector<Group>& groups, const KeyFormat& format, const Entries& from,
                    const Run* group_runs, uint32_t* cursors, const Entries& to, Run* runs);

}  // namespace tpuinput
