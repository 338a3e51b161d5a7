// Decoded rows as a record batch of Arrow's C data interface.
#include "group_reader.h"

namespace tpuinput::parquet {
namespace {

using rows::ArrowArray;
using rows::ArrowSchema;

// What one struct points to. Each has its own, since a consumer may move a child away.
template <typename Struct>
struct Node {
  std::shared_ptr<DecodedRows> decoded;
  std::vector<Struct> children;
  std::vector<Struct*> pointers;
  const void* buffers[2] = {};

  ~Node() {
    for (Struct& child : children) {
      if (child.release) child.release(&child);
    }
  }
};

template <typename Struct>
Node<Struct>& Start(Struct& one, const std::shared_ptr<DecodedRows>& decoded, size_t children) {
  auto* node = new Node<Struct>{decoded, std::vector<Struct>(children), {}};
  one = {};
  one.private_data = node;
  one.release = [](Struct* done) {
    delete static_cast<Node<Struct>*>(done->private_data);
    done->release = nullptr;
  };
  for (Struct& child : node->children) node->pointers.push_back(&child);
  one.n_children = children, one.children = node->pointers.data();
  return *node;
}

}  // namespace

void Export(const std::shared_ptr<DecodedRows>& decoded, ArrowSchema& schema, ArrowArray& array) {
  const auto describe = [&](ArrowSchema& one, const char* name, const char* format, size_t children) {
    Start(one, decoded, children);
    one.name = name, one.format = format, one.flags = rows::kNullable;
  };
  const auto fill = [&](ArrowArray& one, int64_t length, int64_t nulls, const void* validity,
                        const void* content, size_t children) {
    one.buffers = Start(one, decoded, children).buffers;
    one.buffers[0] = nulls ? validity : nullptr, one.buffers[1] = content;
    one.length = length, one.null_count = nulls, one.n_buffers = content ? 2 : 1;
  };
  const size_t count = decoded->columns.size();
  describe(schema, "", "+s", count);
  fill(array, decoded->rows, 0, nullptr, nullptr, count);
  for (size_t c = 0; c < count; ++c) {
    const ColumnKind& kind = (*decoded->kinds)[c];
    const DecodedColumn& column = decoded->columns[c];
    const char* const format = kind.format.c_str();
    describe(*schema.children[c], kind.name.c_str(), kind.is_list ? "+L" : format, kind.is_list);
    fill(*array.children[c], decoded->rows, column.nulls, column.validity.data,
         (kind.is_list ? column.offsets : column.values).data, kind.is_list);
    if (!kind.is_list) continue;
    describe(*schema.children[c]->children[0], "element", format, 0);
    fill(*array.children[c]->children[0], column.size, 0, nullptr, column.values.data, 0);
  }
}

}  // namespace tpuinput::parquet
