// Turns serialised tf.train.Example and SequenceExample messages into columns.

#pragma once

#include "column.h"

namespace tpuinput::cells {

// The field numbers of tf.train.Feature.
enum class ListKind { kNone = 0, kBytes = 1, kFloat = 2, kInt64 = 3 };

struct ExampleColumn {
  ListKind kind = ListKind::kNone;  // Of its values; kNone while it has none.
  std::vector<int64_t> offsets{0};  // Step i has the values from offsets[i] to offsets[i + 1].
  std::vector<int64_t> steps;     // They cut the steps into records. With none, a record is a step.
  std::vector<int64_t> integers;  // For kBytes, where each value ends in `bytes`.
  std::vector<float> floats;
  std::vector<char> bytes;
};

struct Examples {
  std::vector<ExampleColumn> columns;
  std::vector<std::string_view> other_names;  // Of the features that were not asked for.
  int64_t bad_record = -1;                    // Parsing stops at the first.
  int64_t bad_column = -1;  // It changes kind there. With -1, the record is no Example.
};

// Gives a column for each of `names`, which are distinct. A feature that a record lacks is an
// empty list.
Examples ParseExamples(const Column& records, const std::vector<std::string>& names);

}  // namespace tpuinput::cells
