// A stack's features in groups that are sorted apart.
//
// Stacked tables hold disjoint rows, so each can be sorted alone, on fewer bits and in less of the
// cache, and their partitions joined afterwards. That pays unless the pieces are tiny.
#pragma once

#include <cstdint>
#include <vector>

#include "loops.h"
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

// Lists the groups' runs as pieces, by owner and then by group, and makes a run of each owner's.
// Returns the number of those. Group g has the runs from cursors[2 * g] to cursors[2 * g + 1].
uint32_t ListPieces(size_t num_groups, uint32_t num_shards, const Run* group_runs,
                    uint32_t* cursors, Piece* pieces, Run* runs);

// Copies the partitions to where their runs say, as plain entries with keys of `local_bits`.
void JoinPieces(const Partitions& from, uint32_t local_bits, const Entries& to);

}  // namespace tpuinput
