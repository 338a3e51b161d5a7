#include "decoded_batch.h"

#include <atomic>

namespace tpuinput::rows {
namespace {

// What the structs of one batch point to. It is freed with the last of them, since a consumer may
// move a child away.
template <typename Struct>
class Nodes {
 public:
  explicit Nodes(const std::shared_ptr<const DecodedBatch>& batch)
      : batch_(batch), structs_(2 * batch->columns.size()), buffers_(3 * structs_.size() + 3) {
    pointers_.reserve(structs_.size());
    for (Struct& one : structs_) pointers_.push_back(&one);
  }

  // Returns three places for its buffers.
  const void** Start(Struct& one, size_t children) {
    one = {};
    one.private_data = this, one.release = Release;
    one.n_children = children, one.children = pointers_.data() + used_;
    used_ += children;
    return &buffers_[3 * alive_++];
  }

 private:
  static void Release(Struct* done) {
    for (int64_t i = 0; i < done->n_children; ++i) {
      if (Struct* child = done->children[i]; child->release) child->release(child);
    }
    done->release = nullptr;
    if (auto* nodes = static_cast<Nodes*>(done->private_data); --nodes->alive_ == 0) delete nodes;
  }

  const std::shared_ptr<const DecodedBatch> batch_;
  std::vector<Struct> structs_;
  std::vector<Struct*> pointers_;
  std::vector<const void*> buffers_;
  size_t used_ = 0;
  std::atomic<size_t> alive_{0};
};

}  // namespace

void Export(const SharedBatch& shared, ArrowSchema& schema, ArrowArray& array) {
  const auto& batch = shared.batch;
  auto schemas = std::make_unique<Nodes<ArrowSchema>>(batch);
  auto arrays = std::make_unique<Nodes<ArrowArray>>(batch);
  const auto describe = [&](ArrowSchema& one, const char* name, const char* format,
                            size_t children) {
    schemas->Start(one, children);
    one.name = name, one.format = format, one.flags = kNullable;
  };
  const auto fill = [&](ArrowArray& one, int64_t length, int64_t nulls, const void* validity,
                        const void* content, size_t children) {
    one.buffers = arrays->Start(one, children);
    one.buffers[0] = nulls ? validity : nullptr, one.buffers[1] = content;
    one.length = length, one.null_count = nulls, one.n_buffers = content ? 2 : 1;
  };
  const size_t count = batch->columns.size();
  describe(schema, "", "+s", count);
  fill(array, batch->rows, 0, nullptr, nullptr, count);
  for (size_t c = 0; c < count; ++c) {
    const DecodedField& field = (*batch->fields)[c];
    const bool is_list = !field.list_format.empty();
    const DecodedColumn& column = batch->columns[c];
    const char* const format = field.format.c_str();
    describe(*schema.children[c], field.name.c_str(), is_list ? field.list_format.c_str() : format,
             is_list);
    fill(*array.children[c], batch->rows, column.nulls, column.validity.data,
         (is_list ? column.offsets : column.values).data, is_list);
    ArrowArray* items = array.children[c];
    if (is_list) {
      describe(*schema.children[c]->children[0], "element", format, 0);
      fill(*(items = items->children[0]), column.size, 0, nullptr, column.values.data, 0);
    }
    if (field.is_text()) items->buffers[items->n_buffers++] = column.text.data;
  }
  schemas.release(), arrays.release();
}

}  // namespace tpuinput::rows
