#include "group_reader.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>

#include "cursor.h"
#include "thread_pool.h"

namespace tpuinput::parquet {
namespace {

constexpr int64_t kMostRows = 1 << 27, kMostExpected = 1 << 26;
constexpr size_t kBytesPerThread = 1 << 19;

}  // namespace

GroupReader::GroupReader(const Columns& columns, std::vector<Chunk> chunks, int64_t rows,
                         int64_t start)
    : fields_(columns.fields),
      kinds_(columns.kinds),
      chunks_(std::move(chunks)),
      rows_(rows),
      start_(start),
      row_(start) {
  Require(chunks_.size() == kinds_.size() && 0 <= start && start < rows);
  for (const Chunk& chunk : chunks_) {
    Require(0 < chunk.start && chunk.start <= chunk.gap_start &&
            chunk.gap_start <= chunk.gap_stop && chunk.gap_stop < chunk.stop &&
            chunk.stop < int64_t{1} << 60 && chunk.values >= rows && 0 <= chunk.first_row &&
            chunk.first_row <= start);
    columns_.emplace_back(kinds_[columns_.size()], chunk);
  }
}

size_t GroupReader::Measure(Storage& storage) {
  size_t bytes = 0;
  for (ColumnReader& column : columns_) bytes += column.Measure(storage);
  return bytes;
}

rows::SharedBatch GroupReader::Read(Storage& storage, int64_t rows, size_t most_held,
                                    uint32_t num_threads) {
  Require(0 < rows && rows <= std::min(rows_ - row_, kMostRows));
  const size_t count = columns_.size();
  std::vector<GrowingColumn> decoded(count);
  size_t bytes = 0;
  for (size_t c = 0; c < count; ++c) {
    const ColumnKind& kind = kinds_[c];
    // A list gets a little more than its share. If that is too little, it moves.
    const double share = (rows < rows_ ? 1.05 : 1.0) * chunks_[c].values / rows_ * rows + 64;
    decoded[c].capacity = kind.is_list ? std::min<double>(share, kMostExpected) : rows;
    bytes += rows::WithSlack(decoded[c].capacity * kind.item_size);
    if (kind.is_list) bytes += rows::WithSlack(8 * (rows + 1));
  }
  rows::Arena arena(bytes);
  for (size_t c = 0; c < count; ++c) {
    GrowingColumn& column = decoded[c];
    column.values = arena.Take(column.capacity * kinds_[c].item_size);
    if (kinds_[c].is_list) column.offsets = arena.Take(8 * (rows + 1));
  }

  std::atomic<size_t> next{0}, held{0};
  const auto read = [&](size_t c) {
    ColumnReader& column = columns_[c];
    if (row_ == start_ && chunks_[c].first_row < start_) {
      column.Read(storage, start_ - chunks_[c].first_row, nullptr);
    }
    column.Read(storage, rows, &decoded[c]);
    const bool is_last = row_ + rows == rows_;
    if (is_last) column.End(storage);
    if (const size_t size = column.held_bytes(); is_last || (held += size) > most_held) {
      if (!is_last) held -= size;
      column.Release();
    }
  };
  std::mutex mutex;
  std::exception_ptr failure;
  RunOnThreads(ThreadsFor(std::min(count, bytes / kBytesPerThread), num_threads), [&](uint32_t) {
    try {
      for (size_t c; (c = next++) < count;) read(c);
    } catch (const std::exception&) {
      std::lock_guard<std::mutex> lock(mutex);
      failure = std::current_exception(), next = count;
    }
  });
  if (failure) std::rethrow_exception(failure);
  row_ += rows;
  return {std::make_shared<rows::DecodedBatch>(
      rows::DecodedBatch{fields_, {decoded.begin(), decoded.end()}, rows})};
}

}  // namespace tpuinput::parquet
