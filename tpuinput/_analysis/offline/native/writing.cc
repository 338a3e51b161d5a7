#include "writing.h"

#include <cstring>

#include "records.h"

namespace tpuinput::cells {
namespace {

void AppendVarint(std::string& out, uint64_t value) {
  for (; value >= 0x80; value >>= 7) out.push_back(static_cast<char>(value | 0x80));
  out.push_back(static_cast<char>(value));
}

void AppendField(std::string& out, int number, std::string_view payload) {
  out.push_back(static_cast<char>(number << 3 | 2));
  AppendVarint(out, payload.size());
  out.append(payload);
}

}  // namespace

std::vector<char> WriteRecords(const std::vector<ListColumn>& columns, int64_t num_rows) {
  std::vector<char> file;
  std::string packed, list, feature, entry, features, example;
  for (int64_t row = 0; row < num_rows; ++row) {
    features.clear();
    for (const ListColumn& column : columns) {
      const int64_t first = column.offsets[row], end = column.offsets[row + 1];
      for (std::string* part : {&packed, &list, &feature, &entry}) part->clear();
      for (int64_t i = first; i < end; ++i) {
        if (column.kind == ListKind::kBytes) {
          const int64_t* cut = column.cuts + i;
          AppendField(list, 1, column.data.substr(cut[0], cut[1] - cut[0]));
        } else if (column.kind == ListKind::kFloat) {
          packed.append(column.data.substr(4 * i, 4));
        } else {
          uint64_t value;
          std::memcpy(&value, column.data.data() + 8 * i, 8);
          AppendVarint(packed, value);
        }
      }
      if (!packed.empty()) AppendField(list, 1, packed);
      AppendField(feature, static_cast<int>(column.kind), list);
      AppendField(entry, 1, column.name);
      AppendField(entry, 2, feature);
      AppendField(features, 1, entry);
    }
    example.clear();
    AppendField(example, 1, features);
    AppendRecord(file, example);
  }
  return file;
}

}  // namespace tpuinput::cells
