// The framing of TFRecord files. A record is its length (8 bytes), that length's checksum (4), the
// message, and the message's checksum (4).

#pragma once

#include "column.h"

namespace tpuinput::cells {

// Returns the CRC-32C of some bytes followed by `data`, given that of those bytes; 0 for none.
uint32_t Crc32c(std::string_view data, uint32_t before);

enum class RecordFault { kNone, kChecksum, kTooLong };

struct Records {
  std::vector<int64_t> offsets{0};         // They cut the data into whole records.
  RecordFault fault = RecordFault::kNone;  // It lies in the length of the record after them.
  uint64_t size = 0;                       // That length.
};

// Finds the whole records at the start of `data`. It reads only their lengths.
Records FindRecords(std::string_view data, uint64_t max_bytes);

struct Messages {
  std::vector<char> data;
  std::vector<int64_t> offsets{0};
};

// Returns the records' messages, up to the first that fails its checksum.
Messages OpenRecords(const Column& records);

// Returns a record's checksum for each `chunk_bytes` of `data`, and for the rest.
std::vector<uint32_t> ChunkChecksums(std::string_view data, size_t chunk_bytes);

void AppendRecord(std::vector<char>& file, std::string_view message);

}  // namespace tpuinput::cells
