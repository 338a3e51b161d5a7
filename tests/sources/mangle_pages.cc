// Decodes a column chunk as it is, and then with some bytes changed. The sanitizers watch.
//
// Each line of stdin has a file, the column's kind, its rows, and the fields of its Chunk.

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <random>

#include "cursor.h"
#include "group_reader.h"

namespace {

namespace pq = tpuinput::parquet;

struct HeldFile : pq::Storage {
  std::string content;

  void Read(int64_t at, size_t size, char* to) override {
    pq::Require(at + size <= content.size());
    content.copy(to, size, at);
  }
  void Decompress(int, std::string_view, char*, size_t) override { throw pq::Doubt(); }
};

bool Decodes(HeldFile& file, const pq::Columns& columns, const pq::Chunk& chunk, int64_t rows,
             std::mt19937& random) try {
  int64_t row = random() % 2 * (random() % rows);
  file.read_ahead = random() % 300;
  pq::GroupReader reader(columns, {chunk}, rows, row);
  reader.Measure(file);
  for (int64_t count; row < rows; row += count) {
    count = 1 + random() % (rows - row);
    const auto column = reader.Read(file, count, random() % 2 << 20, 1).batch->columns[0];
    const int64_t* offsets = column.offsets.As<int64_t>();
    if (offsets && (offsets[0] || !std::is_sorted(offsets, offsets + count + 1) ||
                    offsets[count] != column.size)) {
      std::abort();
    }
  }
  return true;
} catch (const pq::Doubt&) {
  return false;
}

}  // namespace

int main() {
  std::mt19937 random(0);
  int files = 0;
  for (std::string name, format; std::cin >> name >> format; ++files) {
    bool is_list, is_nullable, has_nullable_items;
    int64_t list_size, rows;
    pq::Chunk chunk;
    std::cin >> is_list >> is_nullable >> has_nullable_items >> list_size >> rows >> chunk.start >>
        chunk.gap_start >> chunk.gap_stop >> chunk.stop >> chunk.codec >> chunk.values >>
        chunk.first_row;
    const tpuinput::rows::DecodedField field{"", format, is_list ? "+L" : ""};
    const pq::ColumnKind kind(field, is_nullable, has_nullable_items, list_size);
    const pq::Columns columns{std::make_shared<std::vector<tpuinput::rows::DecodedField>>(1, field),
                              {kind}};
    std::ifstream stream(name, std::ios::binary);
    const std::string content(std::istreambuf_iterator<char>(stream), {});
    for (int trial = 0; trial < 60; ++trial) {
      HeldFile file;
      file.content = content;
      for (int changes = trial % 4; changes > 0; --changes) {
        file.content[chunk.start + random() % (chunk.stop - chunk.start)] = random();
      }
      if (!Decodes(file, columns, chunk, rows, random) && trial % 4 == 0) std::abort();
    }
  }
  std::cout << files << " files\n";
}
