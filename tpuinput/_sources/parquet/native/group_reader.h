// Decodes some columns of a row group in order.

#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "column_reader.h"

namespace tpuinput::parquet {

struct Columns {
  rows::DecodedFields fields;
  std::vector<ColumnKind> kinds;
};

// One thread uses it at a time. All of it throws Doubt, and is of no use afterwards.
class GroupReader {
 public:
  // It starts at row `start` of the group's `rows`.
  GroupReader(const Columns& columns, std::vector<Chunk> chunks, int64_t rows, int64_t start);
  GroupReader(const GroupReader&) = delete;

  // About the bytes that it would hold between two reads, if it had no limit.
  size_t Measure(Storage& storage);
  // Columns that would take it past `most_held` bytes fetch their pages again in the next read.
  rows::SharedBatch Read(Storage& storage, int64_t rows, size_t most_held, uint32_t num_threads);

 private:
  const rows::DecodedFields fields_;
  const std::vector<ColumnKind> kinds_;
  const std::vector<Chunk> chunks_;
  const int64_t rows_, start_;
  int64_t row_;
  std::deque<ColumnReader> columns_;
};

}  // namespace tpuinput::parquet
