// Reads some rows of an uncompressed Arrow record batch from a local file, all columns in one call.

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "decoded_batch.h"

namespace tpuinput::cells {

// Where a field's first node and first buffer stand in a record batch's lists.
struct FieldPlace {
  size_t node, buffer;
  bool has_short_offsets;
};

struct SlicedFields {
  rows::DecodedFields fields;
  std::vector<FieldPlace> places;
};

// As a record batch's header has them.
struct StoredBatch {
  std::vector<int64_t> nodes;    // A length and a count of nulls for each.
  std::vector<int64_t> buffers;  // An offset in the body and a size for each.
  int64_t rows, body, end;       // The last two are bytes of the file.
};

// Those of `checksums.py`. With no bytes covered, nothing is verified.
struct FileChecksums {
  const uint32_t* table;
  int64_t covered, chunk_bytes;
};

// Gives nothing for nulls, damage or a failed read. The reader in Python then has its turn.
std::optional<rows::SharedBatch> ReadSlice(const char* path, const FileChecksums& checksums,
                                           const SlicedFields& sliced, const StoredBatch& stored,
                                           int64_t start, int64_t stop);

}  // namespace tpuinput::cells
