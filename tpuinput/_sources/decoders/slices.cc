#include "slices.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "records.h"

namespace tpuinput::cells {
namespace {

using namespace rows;

constexpr int64_t kPieceChunks = 48;  // Their checksums are computed while they are in the cache.

struct Doubt {};

void Require(bool holds) {
  if (!holds) throw Doubt();
}

struct Range {
  int64_t at, size;
};

class SliceReader {
 public:
  SliceReader(const char* path, const FileChecksums& checksums, const StoredBatch& stored)
      : file_(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)),
        checksums_(checksums),
        stored_(stored) {
    Require(file_ >= 0);
  }
  ~SliceReader() { close(file_); }

  // Returns the length of a node that has no nulls.
  int64_t Length(size_t node) const {
    Require(2 * node + 1 < stored_.nodes.size() && stored_.nodes[2 * node + 1] == 0);
    return stored_.nodes[2 * node];
  }

  Range Items(size_t buffer, int64_t item_size, int64_t start, int64_t stop) const {
    Require(2 * buffer + 1 < stored_.buffers.size());
    const int64_t offset = stored_.buffers[2 * buffer], size = stored_.buffers[2 * buffer + 1];
    Require(offset >= 0 && size >= 0 && size <= stored_.end - stored_.body - offset &&
            (stored_.body + offset) % 8 == 0 && 0 <= start && start <= stop &&
            stop <= size / item_size);
    return {stored_.body + offset + start * item_size, (stop - start) * item_size};
  }

  // A checksum is for a whole chunk.
  Range Widened(Range range) const {
    if (!checksums_.covered) return range;
    const int64_t chunk = checksums_.chunk_bytes, end = range.at + range.size;
    Require(end <= checksums_.covered);
    const int64_t at = range.at / chunk * chunk;
    return {at, std::min((end + chunk - 1) / chunk * chunk, checksums_.covered) - at};
  }

  Allocation Read(Range wanted, Arena& arena) const {
    const Range range = Widened(wanted);
    const Allocation memory = arena.Take(range.size);
    const int64_t chunk = checksums_.chunk_bytes,
                  most = checksums_.covered ? kPieceChunks * chunk : 1 << 30;
    for (int64_t done = 0, size; done < range.size; done += size) {
      size = std::min(most, range.size - done);
      Require(pread(file_, memory.data + done, size, range.at + done) == size);
      if (!checksums_.covered) continue;
      const std::vector<uint32_t> found = ChunkChecksums({memory.data + done, size_t(size)}, chunk);
      Require(std::equal(found.begin(), found.end(), checksums_.table + (range.at + done) / chunk));
    }
    return {memory.data + (wanted.at - range.at), memory.owner};
  }

  // Writes offsets that start at 0, and returns the first and the last as they are stored.
  template <typename Offset>
  std::pair<int64_t, int64_t> ReadOffsets(size_t buffer, int64_t start, int64_t stop,
                                          int64_t* to) const {
    Arena none(0);
    const Allocation memory = Read(Items(buffer, sizeof(Offset), start, stop + 1), none);
    const Offset* const offsets = memory.As<Offset>();
    const int64_t rows = stop - start, first = offsets[0];
    Require(first >= 0);
    uint64_t signs = to[0] = 0;
    for (int64_t i = 1; i <= rows; ++i) {
      signs |= offsets[i] | (uint64_t(offsets[i]) - offsets[i - 1]);
      to[i] = uint64_t(offsets[i]) - first;
    }
    Require(signs >> 63 == 0);
    return {first, offsets[rows]};
  }

 private:
  const int file_;
  const FileChecksums& checksums_;
  const StoredBatch& stored_;
};

}  // namespace

std::optional<SharedBatch> ReadSlice(const char* path, const FileChecksums& checksums,
                                     const SlicedFields& sliced, const StoredBatch& stored,
                                     int64_t start, int64_t stop) try {
  Require(0 <= start && start < stop && stop <= stored.rows && stored.rows <= stored.end &&
          0 <= stored.body && stored.body <= stored.end && stored.end < int64_t{1} << 48);
  const SliceReader reader(path, checksums, stored);
  const std::vector<DecodedField>& fields = *sliced.fields;
  DecodedBatch batch{sliced.fields, {fields.size(), DecodedColumn()}, stop - start};
  const size_t offset_bytes = 8 * (batch.rows + 1);
  Arena offsets(WithSlack(offset_bytes) *
                std::count_if(fields.begin(), fields.end(),
                              [](auto& field) { return field.list_format == "+L"; }));
  std::vector<Range> ranges;
  size_t bytes = 0;
  for (size_t c = 0; c < fields.size(); ++c) {
    auto [node, buffer, has_short_offsets] = sliced.places[c];
    std::pair items{start, stop};
    Require(reader.Length(node) == stored.rows);
    if (const std::string& list = fields[c].list_format; list == "+L") {
      int64_t* const to = (batch.columns[c].offsets = offsets.Take(offset_bytes)).As<int64_t>();
      items = has_short_offsets ? reader.ReadOffsets<int32_t>(buffer + 1, start, stop, to)
                                : reader.ReadOffsets<int64_t>(buffer + 1, start, stop, to);
      ++node, buffer += 2;
    } else if (!list.empty()) {
      const int64_t width = std::atoll(list.c_str() + 3);
      Require(width > 0 && stop <= stored.end / width);
      items = {start * width, stop * width};
      ++node, ++buffer;
    }
    Require(items.second <= reader.Length(node));
    batch.columns[c].size = items.second - items.first;
    ranges.push_back(reader.Items(buffer + 1, fields[c].item_size(), items.first, items.second));
    bytes += WithSlack(reader.Widened(ranges.back()).size);
  }
  Arena values(bytes);
  for (size_t c = 0; c < fields.size(); ++c)
    batch.columns[c].values = reader.Read(ranges[c], values);
  return SharedBatch{std::make_shared<DecodedBatch>(std::move(batch))};
} catch (const Doubt&) {
  return {};
}

}  // namespace tpuinput::cells
