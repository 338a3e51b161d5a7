// Decodes some columns of a row group in order, and hands the rows to Arrow.

#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "arrow_abi.h"
#include "column_reader.h"

namespace tpuinput::parquet {

using Kinds = std::shared_ptr<const std::vector<ColumnKind>>;

struct DecodedRows {
  Kinds kinds;
  std::vector<DecodedColumn> columns;
  int64_t rows;
};

// One thread uses it at a time. All of it throws Doubt, and is of no use afterwards.
class GroupReader {
 public:
  // It starts at row `start` of the group's `rows`.
  GroupReader(Kinds kinds, std::vector<Chunk> chunks, int64_t rows, int64_t start);
  GroupReader(const GroupReader&) = delete;

  // About the bytes that it would hold between two reads, if it had no limit.
  size_t Measure(Storage& storage);
  // Columns that would take it past `most_held` bytes fetch their pages again in the next read.
  std::shared_ptr<DecodedRows> Read(Storage& storage, int64_t rows, size_t most_held,
                                    uint32_t num_threads);

 private:
  const Kinds kinds_;
  const std::vector<Chunk> chunks_;
  const int64_t rows_, start_;
  int64_t row_;
  std::deque<ColumnReader> columns_;
};

// Fills both structs, which then keep the rows alive.
void Export(const std::shared_ptr<DecodedRows>& decoded, rows::ArrowSchema& schema,
            rows::ArrowArray& array);

}  // namespace tpuinput::parquet
