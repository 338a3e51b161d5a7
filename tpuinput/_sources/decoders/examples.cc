#include "examples.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

namespace tpuinput::cells {
namespace {

// The protocol buffer wire types.
enum Wire { kVarint = 0, kFixed64 = 1, kSized = 2, kFixed32 = 5 };

struct Field {
  uint64_t number;
  int wire;
  std::string_view payload;
};

bool TakeVarint(std::string_view& text, uint64_t& value) {
  value = 0;
  for (int shift = 0; shift < 70 && !text.empty(); shift += 7) {
    const uint8_t byte = text.front();
    text.remove_prefix(1);
    value |= static_cast<uint64_t>(byte & 0x7f) << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

// Calls `visit` on each field until it returns false. Returns whether the message was sound.
template <typename Visit>
bool ForEachField(std::string_view message, Visit visit) {
  while (!message.empty()) {
    uint64_t tag, size;
    if (!TakeVarint(message, tag) || tag < 8) return false;
    const int wire = tag & 7;
    if (wire == kVarint) {
      std::string_view rest = message;
      if (!TakeVarint(rest, size)) return false;
      size = message.size() - rest.size();
    } else if (wire == kFixed32 || wire == kFixed64) {
      size = wire == kFixed32 ? 4 : 8;
    } else if (wire != kSized || !TakeVarint(message, size)) {
      return false;
    }
    if (size > message.size() || !visit(Field{tag >> 3, wire, message.substr(0, size)})) {
      return false;
    }
    message.remove_prefix(size);
  }
  return true;
}

// Calls `visit(name, serialised value, is_list)` on each entry of an Example's features, which are
// also a SequenceExample's context, and of the latter's feature lists.
template <typename Visit>
bool ForEachFeature(const Column& records, int64_t record, Visit visit) {
  return ForEachField(records.at(record), [&](const Field& features) {
    if (features.number > 2) return true;
    return features.wire == kSized && ForEachField(features.payload, [&](const Field& entry) {
             if (entry.number != 1) return true;
             std::string_view name, feature;
             const auto take = [&](const Field& part) {
               if (part.number <= 2) (part.number == 1 ? name : feature) = part.payload;
               return part.number > 2 || part.wire == kSized;
             };
             if (entry.wire != kSized || !ForEachField(entry.payload, take)) return false;
             visit(name, feature, features.number == 2);
             return true;
           });
  });
}

// Numbers may come packed in one field, or one to a field; their bytes are the same.
bool AddValues(const Field& field, ExampleColumn& column) {
  std::string_view payload = field.payload;
  if (column.kind == ListKind::kBytes) {
    column.bytes.insert(column.bytes.end(), payload.begin(), payload.end());
    column.integers.push_back(static_cast<int64_t>(column.bytes.size()));
    return field.wire == kSized;
  }
  if (column.kind == ListKind::kFloat) {
    for (; payload.size() >= 4; payload.remove_prefix(4)) {
      uint32_t bits = 0;
      for (int i = 3; i >= 0; --i) bits = bits << 8 | static_cast<uint8_t>(payload[i]);
      std::memcpy(&column.floats.emplace_back(), &bits, 4);
    }
    return payload.empty() && (field.wire == kSized || field.wire == kFixed32);
  }
  for (uint64_t value; !payload.empty();) {
    if (!TakeVarint(payload, value)) return false;
    column.integers.push_back(static_cast<int64_t>(value));
  }
  return field.wire == kSized || field.wire == kVarint;
}

bool AddFeature(std::string_view feature, ExampleColumn& column, bool& changed_kind) {
  return ForEachField(feature, [&](const Field& list) {
    if (list.number > 3) return true;
    const auto kind = static_cast<ListKind>(list.number);
    return list.wire == kSized && ForEachField(list.payload, [&](const Field& values) {
             if (values.number != 1) return true;
             changed_kind = column.kind != ListKind::kNone && column.kind != kind;
             column.kind = kind;
             return !changed_kind && AddValues(values, column);
           });
  });
}

}  // namespace

Examples ParseExamples(const Column& records, const std::vector<std::string>& names) {
  Examples examples;
  examples.columns.resize(names.size());
  std::unordered_map<std::string_view, int64_t> places;  // -1 for any other feature.
  for (size_t i = 0; i < names.size(); ++i) places[names[i]] = i;
  std::vector<std::pair<std::string_view, bool>> features(names.size());

  for (int64_t record = 0; record < records.num_cells; ++record) {
    // Of two entries with one name the last counts, as in any protocol buffer map.
    std::fill(features.begin(), features.end(), std::pair(std::string_view(), false));
    bool sound = ForEachFeature(records, record, [&](auto name, auto feature, bool is_list) {
      const auto [place, is_new] = places.try_emplace(name, -1);
      if (is_new) examples.other_names.push_back(name);
      if (place->second >= 0) features[place->second] = {feature, is_list};
    });
    for (size_t i = 0; sound && i < names.size(); ++i) {
      ExampleColumn& column = examples.columns[i];
      bool changed_kind = false;
      const auto add_step = [&](std::string_view step) {
        const bool added = AddFeature(step, column, changed_kind);
        column.offsets.push_back(
            static_cast<int64_t>(column.integers.size() + column.floats.size()));
        return added;
      };
      const auto [feature, is_list] = features[i];
      if (is_list && column.steps.empty()) {  // Each record so far was one step.
        for (int64_t before = 0; before <= record; ++before) column.steps.push_back(before);
      }
      sound = !is_list ? add_step(feature) : ForEachField(feature, [&](const Field& step) {
        return step.number != 1 || (step.wire == kSized && add_step(step.payload));
      });
      if (changed_kind) examples.bad_column = static_cast<int64_t>(i);
      if (!column.steps.empty()) column.steps.push_back(column.offsets.size() - 1);
    }
    if (!sound) {
      examples.bad_record = record;
      break;
    }
  }
  return examples;
}

}  // namespace tpuinput::cells
