// A task's first stage: reads one SparseCore's rows of each feature, and cleans them if need be.
#pragma once

#include <cstdint>

#include "groups.h"
#include "loops.h"
#include "pack.h"
#include "scratch.h"

namespace tpuinput {

// The part of one feature's input that one SparseCore takes. Checked to lie inside the input.
struct Slice {
  uint64_t first_row, rows;
  uint64_t begin, end;  // Ids.
};

// How a stack's gains come about in this batch.
struct GainRule {
  bool weighted = false;
  // Whether samples differ in scale, and so Scratch::scales is used.
  bool per_sample = false;
  double scale = 1;  // That of all samples otherwise; always 1 with weights.
};

class Collector {
 public:
  Collector(const Loops& loops, const Scratch& scratch, const GainRule& gains, const uint8_t* mask,
            Stats& stats, const Entries& to)
      : loops_(loops),
        scratch_(scratch),
        gains_(gains),
        mask_(mask),
        stats_(stats),
        keys_(to.keys),
        samples_(to.samples) {}

  // Appends to the keys, and to the samples or the scratch's pairs, and sets the slice's scales.
  Status Add(const Group& group, const Feature& feature, const Input& input, const Slice& slice);
  // The usual case, which makes no keys: the sort is to read and check the ids in `source`. Returns
  // false if the slice is likely to need cleaning, or to hold a single id.
  bool AddUnread(const Group& group, const Feature& feature, const Input& input, const Slice& slice,
                 Source& source);

  uint32_t count() const { return count_; }

 private:
  bool AddIfClean(const KeyRule& rule, const Feature& feature, const Input& input,
                  const Slice& slice);
  template <typename Id>
  Status AddCleaned(const KeyRule& rule, const Feature& feature, const Input& input,
                    const Slice& slice);
  bool AddWholeRows(const Feature& feature, const Input& input, const Slice& slice,
                    bool needs_samples);
  bool AddWholeSequences(const Feature& feature, const Input& input, const Slice& slice);
  void PairUp(uint32_t size);
  Status AddKeys(const KeyRule& rule, const uint32_t* kept, uint32_t size);
  float Scale(Combiner combiner, uint32_t at, uint32_t length) const;
  bool HasMaskedRow(const Slice& slice) const;
  void AddSamples(const Feature& feature, uint32_t row, uint32_t at, uint32_t length);

  const Loops& loops_;
  const Scratch& scratch_;
  const GainRule gains_;
  const uint8_t* const mask_;
  Stats& stats_;
  uint32_t *const keys_, *const samples_;
  uint32_t count_ = 0;
};

// Works out the rule from what is known before any id is read.
GainRule GainRuleOf(const Stack& stack, const Request& request);

}  // namespace tpuinput
