// The rows of several tables, joined or in another order.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "gather.h"
#include "table.h"

namespace tpuinput::rows {

struct Piece {
  const Table* table;
  int64_t start, stop;
};

// One column of all the pieces, and the form that holds them all.
struct JoinedColumn {
  std::vector<Part> values, weights;
  Item item;
  int64_t width;
  int64_t size = 0;  // The values in the pieces' rows.
};

// With `wide`, the result is for a user: int32 becomes int64, and no column keeps another alive.
// Gives nothing if no one form holds a column, as for ids past int64 beside negative ones.
std::optional<std::vector<JoinedColumn>> JoinColumns(const std::vector<Piece>& pieces, bool wide);

Table Concatenate(const std::vector<Piece>& pieces, const std::vector<JoinedColumn>& columns,
                  bool wide);

// The rounds of `mixed` in `shuffle.py`, each a factor and a key. It writes `rows` numbers.
void Mix(const std::vector<std::pair<uint32_t, uint32_t>>& rounds, int bits, int64_t rows,
         int64_t* order);

// The pieces must outlive it. Threads may share it.
class Reordering {
 public:
  // `order` has places among all the pieces' rows. Throws std::out_of_range for one that is none.
  Reordering(const std::vector<Piece>& pieces, std::vector<JoinedColumn> columns,
             const int64_t* order, int64_t size, bool wide);

  int64_t size() const { return picks_.size(); }
  // Whether `Take` copies any column.
  bool copies() const { return copies_; }
  Table Take(int64_t start, int64_t stop) const;

 private:
  size_t BytesFor(bool short_rows, int64_t count) const;
  bool HasShortRows(const JoinedColumn& column) const;
  TableColumn Gathered(const JoinedColumn& column, int64_t start, int64_t stop, Arena& arena) const;

  const std::vector<JoinedColumn> columns_;
  const bool wide_;
  int64_t rows_ = 0;
  bool copies_ = false;
  std::vector<RowRange> ranges_;
  std::vector<int64_t> picks_;
  // Short rows share their cache lines, which each `Take` would fetch again. So they are put in
  // order all at once.
  std::vector<TableColumn> ordered_;
};

}  // namespace tpuinput::rows
