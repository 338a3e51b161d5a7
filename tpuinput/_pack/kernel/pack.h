// The kernel's interface: one host batch of ids in, SparseCore buffers and statistics out.
//
// The kernel fills the caller's memory and returns a status. It trusts no size or offset, throws
// nothing but std::bad_alloc, and may be called from several threads at once.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <vector>

namespace tpuinput {

inline constexpr uint32_t kAlignment = 8;  // Entries. Every partition starts at a multiple.
inline constexpr uint32_t kNumBuckets = 64;
inline constexpr int32_t kInt32Max = std::numeric_limits<int32_t>::max();
inline constexpr int32_t kGapId = kInt32Max;
inline constexpr float kGapGain = std::numeric_limits<float>::quiet_NaN();

enum class Combiner { kSum, kMean, kSqrtn };
enum class Truncate { kError, kKeepFirst, kKeepLast };
enum class OnInvalid { kError, kDrop, kMod };
enum class Padding { kNone, kNonNegative, kNegative };
enum class IdType { kInt32, kUint32, kInt64, kUint64 };

// The instructions that the loops use. Each gives the same bits.
enum class Path { kPortable, kAvx2, kAvx512 };

struct Feature {
  uint32_t input = 0;  // Its place in Request::inputs.
  uint32_t rows = 0;   // On this host.
  uint32_t vocabulary_size = 0;
  uint32_t rotation = 0;
  uint32_t row_offset = 0;
  uint32_t sample_offset = 0;
  uint32_t max_length = 0;  // 0 for no limit.
  bool sequence = false;
  Combiner combiner = Combiner::kSum;
  Truncate truncate = Truncate::kError;
  OnInvalid on_invalid = OnInvalid::kError;
  Padding padding = Padding::kNone;
  uint64_t padding_id = 0;  // Two's complement if negative.
};

struct Stack {
  std::vector<Feature> features;  // By rising sample_offset.
  uint32_t max_ids = kInt32Max;
  uint32_t max_unique_ids = kInt32Max;
  uint32_t buffer_size = 0;  // Entries a core.
  // Where its four [cores, n] arrays start in Request::output, in 4-byte words.
  uint64_t row_pointers_at = 0, embedding_ids_at = 0, sample_ids_at = 0, gains_at = 0;
};

// What stays the same from step to step.
struct Setup {
  std::vector<Stack> stacks;
  uint32_t cores = 1;  // On this host.
  uint32_t sparsecores_per_core = 1;
  uint32_t num_shards = 1;  // The SparseCores of the slice, a power of two.
  bool contiguous = false;
  bool drop = false;                       // Whether to cut an overfull partition to its limits.
  uint32_t max_minibatches = kNumBuckets;  // That the contiguous layout has row pointers for.
  // Words from one core's part of an array to the next core's. With 0, they follow each other.
  uint64_t core_stride = 0;
  float gap_gain = kGapGain;
};

// One feature's ids. Row i is offsets[i] to offsets[i + 1], or `width` ids if there are no offsets.
struct Input {
  const void* ids = nullptr;
  IdType type = IdType::kInt32;
  uint64_t size = 0;               // Of ids, and of weights.
  const float* weights = nullptr;  // Optional.
  const int64_t* offsets = nullptr;
  uint64_t rows = 0;
  uint64_t width = 0;
};

// Zeroed arrays for what the cores ask of each owner. The first three are [stacks, cores, owners].
struct Loads {
  uint32_t* max_ids;  // In the fullest of the core's partitions.
  uint32_t* max_unique_ids;
  uint32_t* entries;        // In all of them.
  uint32_t* padded_totals;  // [stacks, cores * sparsecores_per_core]
};

struct Request {
  std::vector<Input> inputs;
  const uint8_t* mask = nullptr;  // Optional; rows marked 0 give no ids.
  uint64_t mask_size = 0;

  int32_t* output = nullptr;  // 32-byte aligned. Null to measure without writing.
  uint64_t output_size = 0;
  bool fill_tails = true;        // False if the caller has zeroed what lies past the last pointers.
  const Loads* loads = nullptr;  // Optional.

  uint64_t cuts = 0;  // Bit b ends a minibatch after bucket b. Needs the contiguous layout.
  bool find_max_ends = false;  // Whether to fill Result::max_ends.
  uint32_t num_threads = 1;    // At most. With 0, the CPUs that this process may run on.
  uint64_t memory_limit = std::numeric_limits<uint64_t>::max();  // Bytes of working memory.
  Path path = Path::kAvx512;  // The widest to use, if the CPU has it.
  // Waking a thread costs about as much as packing this many ids.
  uint64_t ids_per_thread = 16384;
};

// The first three describe the batch before dropping.
struct Stats {
  uint64_t max_ids = 0, max_unique_ids = 0, max_padded_total = 0;
  uint64_t invalid_ids = 0, truncated_ids = 0;
  uint64_t over_limits = 0;                        // Ids cut from overfull partitions.
  uint64_t over_buffer = 0;                        // Entries that did not fit the buffer.
  uint64_t bucket_ids = 0, bucket_unique_ids = 0;  // The fullest bucket of an overfull partition.
};

enum class Status {
  kOk,
  kBadSetup,    // The setup or the request contradicts itself: a bug in the caller.
  kBadOffsets,  // An input's offsets fall, or leave its ids.
  kBadValue,    // An id, a weight or a row's length breaks its feature's rules.
  kBadGain,     // Finite weights made a gain that is not.
  kTooLarge,    // A SparseCore's ids pass int32, or sorting them passes the memory limit.
};

struct Result {
  Status status = Status::kOk;
  uint32_t stack = 0;  // The first stack with that status.
  std::vector<Stats> stats;
  // A minibatch that starts at bucket b fits every limit if it ends before bucket max_ends[b].
  std::array<uint8_t, kNumBuckets> max_ends{};
};

Result Pack(const Setup& setup, const Request& request);

// The widest path that this CPU has. It has the narrower ones too.
Path WidestPath();

}  // namespace tpuinput
