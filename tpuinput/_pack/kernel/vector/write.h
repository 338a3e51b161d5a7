// From entries to the buffers. See all.h.

// The buffers are aligned to 8 entries and no more.
constexpr size_t kStep = std::min<size_t>(kLanes, kAlignment);
using Step = Vector<kStep>;

// Entries as the buffers hold them.
struct Decoded {
  Step rows, samples, gains;
};

TPUINPUT_INLINE Decoded Gap(const Destination& to) {
  return {All<Step>(kGapId), All<Step>(kGapId), All<Step>(Load<uint32_t>(&to.gap_gain))};
}

// The first `count` lanes of `a`, and the rest of `b`.
TPUINPUT_INLINE Decoded Spliced(const Decoded& a, int32_t count, const Decoded& b) {
  const auto first = SignedOf<Step>(Iota<Step>()) < count;
  return {first ? a.rows : b.rows, first ? a.samples : b.samples, first ? a.gains : b.gains};
}

class Decoder {
 public:
  TPUINPUT_INLINE Decoder(const Entries& entries, const EntryFormat& format)
      : keys_(entries.keys),
        samples_(format.packed ? entries.keys : entries.samples),
        gains_(entries.gains),
        format_(format) {}

  TPUINPUT_INLINE Decoded At(ptrdiff_t i) const {
    return {(Load<Step>(keys_ + i) >> format_.row_shift & format_.row_mask) + format_.first_row,
            (Load<Step>(samples_ + i) & format_.sample_mask) + format_.first_sample,
            Load<Step>(gains_ + i)};
  }

 private:
  const uint32_t *const keys_, *const samples_;
  const float* const gains_;
  const EntryFormat format_;
};

template <bool kStream>
TPUINPUT_INLINE void Put(void* to, Step lanes) {
  kStream ? Stream(to, lanes) : Store(to, lanes);
}

// Streaming is a third faster with whole lines of each array in turn.
constexpr size_t kBurst = 32;

// Writes `step(i)` for each of `kSteps`, from `position` on.
template <bool kStream, size_t kSteps, typename Steps>
TPUINPUT_INLINE void PutSteps(const Destination& to, size_t position, Steps step) {
  Decoded steps[kSteps];
#pragma GCC unroll 16
  for (size_t i = 0; i < kSteps; ++i) steps[i] = step(i);
  const auto put = [&](auto* array, Step Decoded::* field) TPUINPUT_INLINE_LAMBDA {
#pragma GCC unroll 16
    for (size_t i = 0; i < kSteps; ++i) Put<kStream>(array + position + i * kStep, steps[i].*field);
  };
  put(to.embedding_ids, &Decoded::rows);
  put(to.sample_ids, &Decoded::samples);
  put(to.gains, &Decoded::gains);
}

// Fills pointers `from` to `to` at least, and none from `limit` on.
TPUINPUT_INLINE void FillPointers(int32_t* pointers, size_t from, size_t to, size_t limit,
                                  uint32_t value) {
  do {
    if (from + kStep > limit) {
      for (; from < to; ++from) pointers[from] = value;
      return;
    }
    Store(pointers + from, All<Step>(value));
    from += kStep;
  } while (from < to);
}

// Writes the pointers, and calls `work(run, size)` for each run of which `size` entries fit.
template <typename Work>
TPUINPUT_INLINE void PlaceRuns(const Partitions& from, const Destination& to, uint32_t position,
                               Work work) {
  size_t pointer = to.first_pointer;
  const bool has_gaps = from.num_runs != to.end_pointer - to.first_pointer;
  const Run* const end = from.runs + from.num_runs;
  for (const Run* next = from.runs; next != end && position < to.capacity;) {
    const Run run = *next++;
    const uint32_t size = std::min(run.size, to.capacity - position);
    if (has_gaps) FillPointers(to.row_pointers, pointer, run.owner, to.end_pointer, position);
    to.row_pointers[run.owner] = position + size;
    pointer = run.owner + 1;
    work(run, size);
    position += Padded(size);
  }
  FillPointers(to.row_pointers, pointer, to.end_pointer, to.end_pointer, position);
}

// First lists the buffers' blocks of 8 entries, which spares a mispredicted branch for every run.
template <bool kStream>
__attribute__((noinline)) uint32_t WriteShortRuns(const Partitions& from, const Scratch& scratch,
                                                  const Destination& given, size_t position) {
  const Destination to = given;
  // Each block's first entry, and how many of its entries belong to a gap.
  uint32_t* const starts = scratch.spare[0];
  auto* const gaps = reinterpret_cast<uint8_t*>(scratch.spare[1]);
  std::memset(gaps, 0, from.num_runs + from.num_entries / kAlignment);
  size_t blocks = 0;
  PlaceRuns(from, to, position, [&](const Run& run, uint32_t size) TPUINPUT_INLINE_LAMBDA {
    const size_t end = blocks + Padded(size) / kAlignment;
    Lanes start = Iota() * kAlignment + run.begin;
    do {
      Store(starts + blocks, start);
      start += uint32_t{kLanes * kAlignment};
    } while ((blocks += kLanes) < end);
    gaps[(blocks = end) - 1] = -size % kAlignment;
  });

  const Decoder decoder(from.entries, from.formats[0]);
  const Decoded gap = Gap(to);
  size_t first = 0;
  const auto step = [&](size_t i) TPUINPUT_INLINE_LAMBDA {
    const size_t block = first + i * kStep / kAlignment, lane = i * kStep % kAlignment;
    return Spliced(decoder.At(starts[block] + lane), kAlignment - lane - gaps[block], gap);
  };
  for (; first + kBurst / kAlignment <= blocks; first += kBurst / kAlignment, position += kBurst) {
    PutSteps<kStream, kBurst / kStep>(to, position, step);
  }
  for (; first < blocks; ++first, position += kAlignment) {
    PutSteps<kStream, kAlignment / kStep>(to, position, step);
  }
  return position;
}

// Writes whole steps only. What a piece leaves over waits for the next piece, or for the gap.
template <bool kStream>
__attribute__((noinline)) uint32_t WriteLongRuns(const Partitions& from, const Scratch&,
                                                 const Destination& given, size_t position) {
  const Destination to = given;
  const Piece* pieces = from.pieces;
  const auto put = [&](const Decoded& step) TPUINPUT_INLINE_LAMBDA {
    PutSteps<kStream, 1>(to, position, [&](size_t) TPUINPUT_INLINE_LAMBDA { return step; });
    position += kStep;
  };
  PlaceRuns(from, to, position, [&](const Run& run, uint32_t size) TPUINPUT_INLINE_LAMBDA {
    Decoded waiting = {};
    size_t left = 0;  // The lanes of `waiting` that count, between pieces.
    while (size != 0) {
      const Piece piece = NextPiece(run, pieces);
      const Decoder decoder(from.entries, from.formats[piece.group]);
      const uint32_t taken = std::min(piece.size, size);
      ptrdiff_t next = ptrdiff_t{piece.begin} - ptrdiff_t(left);
      waiting = Spliced(waiting, left, decoder.At(next));
      size -= taken, left += taken;
      if (left < kStep) continue;
      put(waiting);
      next += kStep, left -= kStep;
      const auto step = [&](size_t i)
                            TPUINPUT_INLINE_LAMBDA { return decoder.At(next + i * kStep); };
      for (; left >= kBurst; left -= kBurst, next += kBurst, position += kBurst) {
        PutSteps<kStream, kBurst / kStep>(to, position, step);
      }
      for (; left >= kStep; left -= kStep, next += kStep) put(step(0));
      waiting = step(0);
    }
    for (; left != 0 || position % kAlignment != 0; left = 0) put(Spliced(waiting, left, Gap(to)));
  });
  return position;
}

// From this mean size on, the runs' branches cost less than listing their blocks.
constexpr uint64_t kLeastLongRun = 256;

uint32_t Write(const Partitions& from, const Scratch& scratch, const Destination& to,
               uint32_t position) {
  if (from.pieces != nullptr || from.num_entries >= kLeastLongRun * from.num_runs) {
    return (to.stream ? WriteLongRuns<true> : WriteLongRuns<false>)(from, scratch, to, position);
  }
  return (to.stream ? WriteShortRuns<true> : WriteShortRuns<false>)(from, scratch, to, position);
}

void FillGap(const Destination& given, uint32_t position) {
  const Destination to = given;
  const auto fill = [&](void* array, Step value) TPUINPUT_INLINE_LAMBDA {
    for (size_t i = position; i < to.capacity; i += kStep) {
      void* const place = static_cast<uint32_t*>(array) + i;
      to.stream ? Put<true>(place, value) : Put<false>(place, value);
    }
  };
  const Decoded gap = Gap(to);
  fill(to.embedding_ids, gap.rows);
  fill(to.sample_ids, gap.samples);
  fill(to.gains, gap.gains);
}
