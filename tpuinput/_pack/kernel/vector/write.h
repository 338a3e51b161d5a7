// From entries to the buffers. See all.h.

// The buffers are aligned to 8 entries and no more.
constexpr size_t kStep = std::min<size_t>(kLanes, kAlignment);
using Step = Vector<kStep>;

template <bool kStream>
TPUINPUT_INLINE void Put(void* to, Step lanes) {
  kStream ? Stream(to, lanes) : Store(to, lanes);
}

// Fills pointers `from` to `to` at least, and none from `limit` on.
TPUINPUT_INLINE void FillPointers(int32_t* pointers, size_t from, size_t to, size_t limit,
                                  uint32_t value) {
  do {
    if (from + kLanes > limit) {
      for (; from < to; ++from) pointers[from] = value;
      return;
    }
    Store(pointers + from, All(value));
    from += kLanes;
  } while (from < to);
}

// The buffers as blocks of 8 entries: where each comes from, and what was left of its run there.
// Listing them first spares the writing a mispredicted branch for every run.
struct Blocks {
  uint32_t *starts, *lefts;
  size_t count;
};

// Writes the pointers too.
TPUINPUT_INLINE Blocks ListBlocks(const Run* runs, uint32_t num_runs, const Destination to,
                                  uint32_t position, const Scratch& scratch) {
  Blocks blocks = {scratch.spare[0], scratch.spare[1], 0};
  size_t pointer = to.first_pointer;
  for (const Run* next = runs; next != runs + num_runs && position < to.capacity;) {
    const Run run = *next++;
    const uint32_t size = std::min(run.size, to.capacity - position),
                   count = Padded(size) / kAlignment;
    FillPointers(to.row_pointers, pointer, run.owner, to.end_pointer, position);
    to.row_pointers[run.owner] = position + size;
    pointer = run.owner + 1;
    Lanes done = Iota() * kAlignment;
    size_t i = 0;
    do {
      Store(blocks.starts + blocks.count + i, run.begin + done);
      Store(blocks.lefts + blocks.count + i, size - done);
      done += uint32_t{kLanes * kAlignment};
    } while ((i += kLanes) < count);
    blocks.count += count, position += count * kAlignment;
  }
  FillPointers(to.row_pointers, pointer, to.end_pointer, to.end_pointer, position);
  return blocks;
}

TPUINPUT_INLINE Step GapGains(const Destination& to) {
  return All<Step>(Load<uint32_t>(&to.gap_gain));
}

// Streaming is a third faster with whole lines of each array in turn, so kCount blocks go together.
template <bool kStream, size_t kCount>
TPUINPUT_INLINE void PutBlocks(const Entries& entries, const Blocks& blocks, size_t first,
                               uint32_t local_mask, const Destination& to, size_t position) {
  constexpr size_t kSteps = kCount * kAlignment / kStep;
  size_t from[kSteps];
  SignedOf<Step> live[kSteps];
#pragma GCC unroll 8
  for (size_t i = 0; i < kSteps; ++i) {
    const size_t block = first + i * kStep / kAlignment, lane = i * kStep % kAlignment;
    from[i] = blocks.starts[block] + lane;
    live[i] = SignedOf<Step>(Iota<Step>() + uint32_t(lane)) < int32_t(blocks.lefts[block]);
  }
  const auto put = [&](void* array, const void* values, uint32_t mask,
                       Step gap) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (size_t i = 0; i < kSteps; ++i) {
      const Step loaded = Load<Step>(static_cast<const uint32_t*>(values) + from[i]) & mask;
      Put<kStream>(static_cast<uint32_t*>(array) + position + i * kStep, live[i] ? loaded : gap);
    }
  };
  put(to.embedding_ids, entries.keys, local_mask, All<Step>(kGapId));
  put(to.sample_ids, entries.samples, ~0u, All<Step>(kGapId));
  put(to.gains, entries.gains, ~0u, GapGains(to));
}

// The inside of a long run needs no masks.
constexpr size_t kLongRun = 256, kBurst = 64;

template <bool kStream>
TPUINPUT_INLINE void PutBurst(void* to, const void* from, uint32_t mask) {
#pragma GCC unroll 16
  for (size_t i = 0; i < kBurst; i += kStep) {
    Put<kStream>(static_cast<uint32_t*>(to) + i,
                 Load<Step>(static_cast<const uint32_t*>(from) + i) & mask);
  }
}

template <bool kStream>
__attribute__((noinline)) uint32_t WriteBlocks(const Entries entries, const Blocks blocks,
                                               uint32_t local_mask, const Destination to,
                                               size_t position) {
  constexpr size_t kTogether = 4;
  size_t i = 0;
  for (; i + kTogether <= blocks.count; i += kTogether, position += kTogether * kAlignment) {
    if (blocks.lefts[i] >= kLongRun) {
      for (size_t left = blocks.lefts[i], from = blocks.starts[i]; left >= 2 * kBurst;
           left -= kBurst, from += kBurst, position += kBurst, i += kBurst / kAlignment) {
        PutBurst<kStream>(to.embedding_ids + position, entries.keys + from, local_mask);
        PutBurst<kStream>(to.sample_ids + position, entries.samples + from, ~0u);
        PutBurst<kStream>(to.gains + position, entries.gains + from, ~0u);
      }
    }
    PutBlocks<kStream, kTogether>(entries, blocks, i, local_mask, to, position);
  }
  for (; i < blocks.count; ++i, position += kAlignment) {
    PutBlocks<kStream, 1>(entries, blocks, i, local_mask, to, position);
  }
  return position;
}

uint32_t Write(const Entries& entries, const Run* runs, uint32_t num_runs, uint32_t local_bits,
               const Scratch& scratch, const Destination& to, uint32_t position) {
  const Blocks blocks = ListBlocks(runs, num_runs, to, position, scratch);
  const auto write = to.stream ? WriteBlocks<true> : WriteBlocks<false>;
  return write(entries, blocks, (1u << local_bits) - 1, to, position);
}

void FillGap(const Destination& given, uint32_t position) {
  const Destination to = given;
  const auto fill = [&](void* array, Step value) __attribute__((always_inline)) {
    for (size_t i = position; i < to.capacity; i += kStep) {
      void* const place = static_cast<uint32_t*>(array) + i;
      to.stream ? Put<true>(place, value) : Put<false>(place, value);
    }
  };
  fill(to.embedding_ids, All<Step>(kGapId));
  fill(to.sample_ids, All<Step>(kGapId));
  fill(to.gains, GapGains(to));
}
