#include "collect.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <type_traits>

#include "row_scale.h"

namespace tpuinput {
namespace {

// Writes whole blocks, into the slack or what the next row overwrites, to spare a branch an id.
inline void Repeat(uint32_t* to, uint32_t count, uint32_t value) {
  constexpr uint32_t kBlock = 32;
  for (uint32_t* const end = to + count; to < end; to += kBlock) std::fill_n(to, kBlock, value);
}

// The remainder from 0 to size - 1, as Python defines it.
template <typename Id>
uint32_t Remainder(Id id, uint32_t size) {
  if constexpr (std::is_signed_v<Id>) {
    if (id < 0) return size - 1 - static_cast<std::make_unsigned_t<Id>>(~id) % size;
  }
  return static_cast<std::make_unsigned_t<Id>>(id) % size;
}

// Reads each offset once, so a caller that changes them during the call cannot lead us astray.
inline bool RowEnd(const Input& input, const Slice& slice, uint64_t row, uint64_t begin,
                   uint64_t& end) {
  end = input.offsets != nullptr ? input.offsets[slice.first_row + row + 1] : begin + input.width;
  return begin <= end && end <= slice.end;
}

bool IsNarrow(IdType type) { return type == IdType::kInt32 || type == IdType::kUint32; }

KeyRule KeyRuleOf(const Group& group, const Feature& feature) {
  const bool pads =
      feature.padding == Padding::kNonNegative && feature.padding_id < feature.vocabulary_size;
  return {group.format, feature.rotation, feature.row_offset - group.row_offset,
          feature.vocabulary_size, pads ? static_cast<uint32_t>(feature.padding_id) : ~0u};
}

// Guesses from a few ids whether they are inside the table, and differ. The latter matters only
// where they are enough to be counted.
template <typename Id>
bool LookUsual(const void* given, uint32_t count, uint32_t vocabulary_size) {
  const Id* const ids = static_cast<const Id*>(given);
  if (count == 0) return true;
  const bool equal = count >= 512 && ids[0] == ids[count / 2] && ids[0] == ids[count - 1];
  return ids[0] < vocabulary_size && !equal;
}

}  // namespace

GainRule GainRuleOf(const Stack& stack, const Request& request) {
  GainRule rule;
  for (const Feature& feature : stack.features) {
    const Input& input = request.inputs[feature.input];
    rule.weighted |= input.weights != nullptr;
    const bool dense = input.offsets == nullptr;
    const bool single = feature.sequence || feature.max_length == 1 || (dense && input.width <= 1);
    const bool whole = dense && feature.padding == Padding::kNone &&
                       feature.on_invalid != OnInvalid::kDrop &&
                       (feature.max_length == 0 || feature.max_length >= input.width);
    const double scale = single ? 1 : ScaleOf(feature.combiner, input.width);
    const bool varies = input.weights != nullptr || (!single && !whole);
    rule.per_sample |= varies && feature.combiner != Combiner::kSum;
    rule.per_sample |= &feature != &stack.features.front() && scale != rule.scale;
    rule.scale = scale;
  }
  rule.per_sample |= rule.weighted && rule.scale != 1;
  return rule;
}

inline float Collector::Scale(Combiner combiner, uint32_t at, uint32_t length) const {
  if (!gains_.weighted || combiner == Combiner::kSum) return ScaleOf(combiner, length);
  float* const weights = scratch_.weights + at;
  return combiner == Combiner::kMean ? DivisorOf<Combiner::kMean>(weights, length)
                                     : DivisorOf<Combiner::kSqrtn>(weights, length);
}

inline void Collector::AddSamples(const Feature& feature, uint32_t row, uint32_t at,
                                  uint32_t length) {
  if (!feature.sequence) {
    const uint32_t sample = feature.sample_offset + row;
    Repeat(samples_ + at, length, sample);
    if (gains_.per_sample) scratch_.scales[sample] = Scale(feature.combiner, at, length);
    return;
  }
  const uint32_t first = feature.sample_offset + row * feature.max_length;
  std::iota(samples_ + at, samples_ + at + length, first);
  for (uint32_t i = 0; gains_.per_sample && i < length; ++i) {
    scratch_.scales[first + i] = Scale(feature.combiner, at + i, 1);
  }
}

void Collector::PairUp(uint32_t size) {
  loops_.pair_up(samples_ + count_, scratch_.weights + count_, size, scratch_.pairs + count_);
}

bool Collector::AddWholeSequences(const Feature& feature, const Input& input, const Slice& slice) {
  const uint32_t size = slice.end - slice.begin;
  if (input.weights != nullptr) {
    std::copy_n(input.weights + slice.begin, size, scratch_.weights + count_);
    if (!AreFinite(scratch_.weights + count_, size)) return false;
  } else if (gains_.weighted) {
    std::fill_n(scratch_.weights + count_, size, 1.0f);
  }
  uint64_t begin = slice.begin, end;
  for (uint32_t row = 0; row < slice.rows; ++row, begin = end) {
    if (!RowEnd(input, slice, row, begin, end) || end - begin > feature.max_length) return false;
    AddSamples(feature, row, count_ + (begin - slice.begin), end - begin);
  }
  if (gains_.weighted) PairUp(size);
  return begin == slice.end;
}

// Sets the scales, and the samples or the pairs, of rows that keep all their ids. Returns false if
// one cannot. Without `needs_samples`, rows of one width may be left with none.
bool Collector::AddWholeRows(const Feature& feature, const Input& input, const Slice& slice,
                             bool needs_samples) {
  if (feature.sequence) {
    const bool full = input.offsets == nullptr && input.width == feature.max_length;
    return (full && !needs_samples && !gains_.weighted && !gains_.per_sample) ||
           AddWholeSequences(feature, input, slice);
  }
  const Rows rows = {input.offsets != nullptr ? input.offsets + slice.first_row : nullptr,
                     input.width,
                     slice.begin,
                     slice.end,
                     static_cast<uint32_t>(slice.rows),
                     feature.max_length != 0 ? feature.max_length : kInt32Max,
                     feature.sample_offset,
                     feature.combiner,
                     gains_.per_sample ? scratch_.scales + feature.sample_offset : nullptr};
  if (!gains_.weighted)
    return loops_.number_rows(rows, needs_samples ? samples_ + count_ : nullptr);
  const float* const weights = input.weights != nullptr ? input.weights + slice.begin : nullptr;
  return loops_.pair_rows(rows, weights, scratch_.pairs + count_);
}

bool Collector::AddUnread(const Group& group, const Feature& feature, const Input& input,
                          const Slice& slice, Source& source) {
  const bool narrow = IsNarrow(input.type);
  const void* const ids = static_cast<const char*>(input.ids) + slice.begin * (narrow ? 4 : 8);
  const uint32_t size = slice.end - slice.begin;
  if (feature.padding != Padding::kNone || HasMaskedRow(slice) ||
      !(narrow ? LookUsual<uint32_t> : LookUsual<uint64_t>)(ids, size, feature.vocabulary_size)) {
    return false;
  }
  source = {ids, narrow, size, KeyRuleOf(group, feature), nullptr, feature.sample_offset, 1};
  if (gains_.weighted) {
    source.first_low = count_;
  } else if (input.offsets != nullptr || (feature.sequence && input.width != feature.max_length)) {
    source.lows = samples_ + count_;
  } else if (!feature.sequence && size != 0) {
    source.width = input.width;
  }
  if (!AddWholeRows(feature, input, slice, source.lows != nullptr)) return false;
  count_ += size;
  return true;
}

// In vector loops, where every id is kept as it is. Adds nothing if one is not.
bool Collector::AddIfClean(const KeyRule& rule, const Feature& feature, const Input& input,
                           const Slice& slice) {
  if (HasMaskedRow(slice)) return false;
  const uint32_t size = slice.end - slice.begin;
  uint32_t* keys = keys_ + count_;
  // A negative id read as unsigned is past every table's end.
  const bool clean =
      IsNarrow(input.type)
          ? loops_.keys_from_32(static_cast<const uint32_t*>(input.ids) + slice.begin, size, rule,
                                keys)
          : loops_.keys_from_64(static_cast<const uint64_t*>(input.ids) + slice.begin, size, rule,
                                keys);
  if (!clean || !AddWholeRows(feature, input, slice, true)) return false;
  count_ += size;
  return true;
}

template <typename Id>
Status Collector::AddCleaned(const KeyRule& rule, const Feature& feature, const Input& input,
                             const Slice& slice) {
  const Id* const ids = static_cast<const Id*>(input.ids);
  // The ids wait here for their keys.
  uint32_t* const kept = scratch_.spare[0];
  float* const weights = scratch_.weights + (gains_.weighted ? count_ : 0);
  const auto padding = static_cast<Id>(feature.padding_id);
  const bool negative = std::is_signed_v<Id> && static_cast<int64_t>(padding) < 0;
  // A padding id that the type cannot hold matches nothing.
  const bool pads = feature.padding == (negative ? Padding::kNegative : Padding::kNonNegative) &&
                    static_cast<uint64_t>(padding) == feature.padding_id;
  const uint32_t vocabulary_size = feature.vocabulary_size;
  const OnInvalid on_invalid = feature.on_invalid;
  const bool weighted = gains_.weighted;

  uint32_t size = 0;
  // One id or padding a row, as in prepared files, needs nothing done by the row.
  if (pads && input.offsets == nullptr && input.width == 1 && !feature.sequence && !weighted &&
      !gains_.per_sample && !HasMaskedRow(slice)) {
    uint32_t* const samples = samples_ + count_;
    const uint32_t first = feature.sample_offset, rows = slice.rows;
    const Id* const slice_ids = ids + slice.begin;
    bool invalid = false;
    for (uint32_t row = 0; row < rows; ++row) {
      const Id id = slice_ids[row];
      kept[size] = id;
      samples[size] = first + row;
      size += id != padding;
      invalid |= (id != padding) & (static_cast<uint64_t>(id) >= vocabulary_size);
    }
    if (!invalid) return AddKeys(rule, kept, size);
    size = 0;
  }
  uint64_t begin = slice.begin, end;
  for (uint32_t row = 0; row < slice.rows; ++row, begin = end) {
    if (!RowEnd(input, slice, row, begin, end)) return Status::kBadOffsets;
    if (mask_ != nullptr && mask_[slice.first_row + row] == 0) continue;
    if (input.weights != nullptr && !AreFinite(input.weights + begin, end - begin)) {
      return Status::kBadValue;
    }
    const uint32_t start = size;
    uint32_t invalid = 0;
    for (uint64_t i = begin; i < end; ++i) {
      const Id id = ids[i];
      const bool real = !(pads & (id == padding));
      const bool inside = static_cast<uint64_t>(id) < vocabulary_size;
      if (weighted) weights[size] = input.weights != nullptr ? input.weights[i] : 1;
      if (on_invalid == OnInvalid::kMod) {
        kept[size] = inside ? id : Remainder(id, vocabulary_size);
        size += real;
      } else {
        kept[size] = id;
        size += real & inside;
        invalid += real & !inside;
      }
    }
    if (invalid != 0 && on_invalid == OnInvalid::kError) return Status::kBadValue;
    stats_.invalid_ids += invalid;

    if (feature.max_length != 0 && size - start > feature.max_length) {
      if (feature.truncate == Truncate::kError) return Status::kBadValue;
      const uint32_t excess = size - start - feature.max_length;
      if (feature.truncate == Truncate::kKeepLast) {
        std::copy(kept + start + excess, kept + size, kept + start);
        if (weighted) std::copy(weights + start + excess, weights + size, weights + start);
      }
      size -= excess;
      stats_.truncated_ids += excess;
    }
    AddSamples(feature, row, count_ + start, size - start);
  }
  return AddKeys(rule, kept, size);
}

bool Collector::HasMaskedRow(const Slice& slice) const {
  return mask_ != nullptr && std::memchr(mask_ + slice.first_row, 0, slice.rows) != nullptr;
}

Status Collector::AddKeys(const KeyRule& rule, const uint32_t* kept, uint32_t size) {
  // Its verdict is of no use here: a remainder may equal the padding id, and is still an id.
  loops_.keys_from_32(kept, size, rule, keys_ + count_);
  if (gains_.weighted) PairUp(size);
  count_ += size;
  return Status::kOk;
}

Status Collector::Add(const Group& group, const Feature& feature, const Input& input,
                      const Slice& slice) {
  const KeyRule rule = KeyRuleOf(group, feature);
  if (AddIfClean(rule, feature, input, slice)) return Status::kOk;
  switch (input.type) {
    case IdType::kInt32:
      return AddCleaned<int32_t>(rule, feature, input, slice);
    case IdType::kUint32:
      return AddCleaned<uint32_t>(rule, feature, input, slice);
    case IdType::kInt64:
      return AddCleaned<int64_t>(rule, feature, input, slice);
    default:
      return AddCleaned<uint64_t>(rule, feature, input, slice);
  }
}

}  // namespace tpuinput
