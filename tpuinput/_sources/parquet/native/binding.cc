// Gives the readers a file or Python's callbacks for their bytes, and releases the GIL.
#include <fcntl.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <optional>

#include "cursor.h"
#include "group_reader.h"
#include "pages.h"

namespace nb = nanobind;
using namespace tpuinput::parquet;
using namespace tpuinput::rows;

namespace {

std::string_view ViewOf(const nb::bytes& data) { return {data.c_str(), data.size()}; }

// It is valid while the object is alive, and of the same size.
std::string_view BytesIn(nb::handle object) {
  Py_buffer view;
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_SIMPLE) < 0) throw nb::python_error();
  const std::string_view bytes(static_cast<const char*>(view.buf), view.len);
  PyBuffer_Release(&view);
  return bytes;
}

// Takes a path as bytes, or a place in the file and the bytes from there on, or a `read_at`.
class PythonStorage : public Storage {
 public:
  PythonStorage(nb::handle source, nb::handle decompress) : decompress_(decompress) {
    read_ahead = 1 << 9;
    if (nb::isinstance<nb::bytes>(source)) {
      path_ = nb::borrow<nb::bytes>(source).c_str();
    } else if (nb::isinstance<nb::tuple>(source)) {
      held_at_ = nb::cast<int64_t>(source[0]), held_ = BytesIn(source[1]);
    } else {
      read_at_ = source, read_ahead = 1 << 17;
    }
  }
  ~PythonStorage() override { Close(); }

  void Open() { Require(!path_ || (file_ = open(path_, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) >= 0); }
  void Close() {
    if (file_ >= 0) close(std::exchange(file_, -1));
  }

  void Read(int64_t at, size_t size, char* to) override {
    if (read_at_) return Fill(to, size, [&] { return read_at_(size, at); });
    if (!path_) {
      Require(at >= held_at_ && size_t(at - held_at_) + size <= held_.size());
      held_.copy(to, size, at - held_at_);
      return;
    }
    for (ssize_t count; size > 0; at += count, to += count, size -= count) {
      Require((count = pread(file_, to, size, at)) > 0);
    }
  }

  void Decompress(int codec, std::string_view stored, char* to, size_t size) override {
    Fill(to, size, [&] {
      char* const bytes = const_cast<char*>(stored.data());
      const auto view = nb::steal(PyMemoryView_FromMemory(bytes, stored.size(), PyBUF_READ));
      if (!view) throw nb::python_error();
      return decompress_(codec, view, size);
    });
  }

 private:
  template <typename Call>
  static void Fill(char* to, size_t size, Call call) {
    nb::gil_scoped_acquire held;
    const nb::object result = call();
    const std::string_view bytes = BytesIn(result);
    Require(bytes.size() == size);
    bytes.copy(to, size);
  }

  nb::handle read_at_, decompress_;
  const char* path_ = nullptr;
  int file_ = -1;
  int64_t held_at_ = 0;
  std::string_view held_;
};

// Gives nothing at a doubt. An error of Python's passes.
template <typename Work>
auto Attempt(nb::handle source, nb::handle decompress, Work work) {
  PythonStorage storage(source, decompress);
  std::optional<decltype(work(storage))> result;
  nb::gil_scoped_release released;
  try {
    storage.Open();
    result = work(storage);
  } catch (const Doubt&) {
  } catch (const std::bad_alloc&) {
  }
  storage.Close();
  return result;
}

// Each has a name, a format, a list's format, and then the arguments of ColumnKind.
using Form = std::tuple<std::string, std::string, std::string, bool, bool, int64_t>;

void MakeColumns(Columns* columns, const std::vector<Form>& forms) {
  auto fields = std::make_shared<std::vector<DecodedField>>();
  std::vector<ColumnKind> kinds;
  for (const auto& [name, format, lists, is_nullable, has_nullable_items, list_size] : forms) {
    fields->push_back({name, format, lists});
    if (!fields->back().item_size() || (lists.empty() ? list_size >= 0 : lists != "+L")) {
      throw nb::value_error("That is no column of numbers or text.");
    }
    kinds.emplace_back(fields->back(), is_nullable, has_nullable_items, list_size);
  }
  new (columns) Columns{fields, kinds};
}

GroupReader* OpenGroup(const Columns& columns,
                       nb::ndarray<const int64_t, nb::shape<-1, 7>, nb::c_contig> chunks,
                       int64_t rows, int64_t start) try {
  static_assert(sizeof(Chunk) == 7 * sizeof(int64_t));
  const auto* first = reinterpret_cast<const Chunk*>(chunks.data());
  return new GroupReader(columns, {first, first + chunks.shape(0)}, rows, start);
} catch (const Doubt&) {
  return nullptr;
}

}  // namespace

NB_MODULE(_pages, m) {
  nb::set_leak_warnings(false);
  nb::class_<GroupReader>(m, "GroupReader")
      .def("measure",
           [](GroupReader& reader, nb::handle source) {
             return Attempt(source, {}, [&](Storage& from) { return reader.Measure(from); });
           })
      .def("read", [](GroupReader& reader, nb::handle source, nb::handle decompress, int64_t rows,
                      size_t most_held, uint32_t num_threads) {
        return Attempt(source, decompress, [&](Storage& from) {
          return reader.Read(from, rows, most_held, num_threads);
        });
      });

  nb::class_<Columns>(m, "StoredColumns").def("__init__", MakeColumns).def("open", OpenGroup);

  m.def("find_integers", [](const nb::bytes& data, const std::vector<uint64_t>& paths) {
    const std::string_view bytes = ViewOf(data);
    ThriftIntegers found;
    {
      std::optional<nb::gil_scoped_release> released;
      if (bytes.size() > 1 << 15) released.emplace();  // A page's header takes less time than this.
      FindIntegers(bytes, paths, found);
    }
    return std::make_tuple(found.size, std::move(found.values));
  });

  m.def("snappy_head", [](const nb::bytes& data, size_t size) {
    const std::string_view stored = ViewOf(data);
    std::string head;
    {
      nb::gil_scoped_release released;
      head = SnappyHead(stored, size);
    }
    return nb::bytes(head.data(), head.size());
  });

  m.def("count_zero_levels", [](const nb::bytes& data, int width, int32_t count) {
    if (width < 1 || width > 8) throw nb::value_error("A level has 1 to 8 bits.");
    const std::string_view levels = ViewOf(data);
    nb::gil_scoped_release released;
    return CountZeroLevels(levels, width, count);
  });
}
