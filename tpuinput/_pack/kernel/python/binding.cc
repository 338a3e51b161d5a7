// The Python module: it builds setups, releases the GIL, and calls Pack.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <vector>

#include "arrays.h"
#include "core_blocks.h"
#include "layout.h"
#include "pack.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tpuinput {
namespace {

void Require(bool condition) {
  if (!condition) throw nb::type_error("The kernel was given arrays that do not fit each other.");
}

bool Takes(const Setup& setup, nb::handle inputs) {
  Request request;
  return python::ReadInputs(setup, inputs, request);
}

nb::tuple Run(const Setup& setup, nb::handle inputs, nb::handle mask, nb::handle output,
              bool fill_tails, bool with_loads, uint64_t cuts, bool find_max_ends,
              uint32_t num_threads, uint64_t memory_limit, Path path) {
  Request request;
  Require(python::ReadInputs(setup, inputs, request));
  python::ReadMaskAndOutput(mask, output, request);
  Loads loads;
  const nb::object load_arrays =
      with_loads ? nb::object(python::NewLoads(setup, loads)) : nb::none();
  if (with_loads) request.loads = &loads;
  request.fill_tails = fill_tails;
  request.cuts = cuts;
  request.find_max_ends = find_max_ends;
  request.num_threads = num_threads;
  request.memory_limit = memory_limit;
  request.path = path;

  Result result;
  {
    nb::gil_scoped_release release;
    result = Pack(setup, request);
  }
  bool fits = true;
  for (size_t i = 0; i < result.stats.size(); ++i) {
    const Stats& s = result.stats[i];
    fits &= s.max_ids <= setup.stacks[i].max_ids &&
            s.max_unique_ids <= setup.stacks[i].max_unique_ids && s.over_buffer == 0;
  }
  return nb::make_tuple(result.status == Status::kOk ? nb::none() : nb::cast(result.status),
                        result.stack, python::NewCounts(result.stats), fits,
                        nb::bytes(result.max_ends.data(), result.max_ends.size()), load_arrays);
}

void AddStack(Setup& setup, uint32_t max_ids, uint32_t max_unique_ids, uint32_t buffer_size) {
  setup.stacks.push_back({{}, max_ids, max_unique_ids, buffer_size});
}

nb::tuple Places(const Setup& setup, uint64_t words) {
  nb::list places;
  for (const Stack& s : setup.stacks) {
    places.append(
        nb::make_tuple(s.row_pointers_at, s.embedding_ids_at, s.sample_ids_at, s.gains_at));
  }
  return nb::make_tuple(words, places);
}

uint64_t Cuts(const nb::bytes& bytes) {
  std::array<uint8_t, kNumBuckets> max_ends;
  Require(bytes.size() == max_ends.size());
  std::copy_n(bytes.c_str(), max_ends.size(), max_ends.begin());
  return FewestCuts(max_ends);
}

void AddFeature(Setup& setup, uint32_t input, uint32_t rows, uint32_t vocabulary_size,
                uint32_t rotation, uint32_t row_offset, uint32_t sample_offset, uint32_t max_length,
                bool sequence, Combiner combiner, Truncate truncate, OnInvalid on_invalid,
                Padding padding, uint64_t padding_id) {
  Require(!setup.stacks.empty());
  setup.stacks.back().features.push_back({input, rows, vocabulary_size, rotation, row_offset,
                                          sample_offset, max_length, sequence, combiner, truncate,
                                          on_invalid, padding, padding_id});
}

}  // namespace

NB_MODULE(_kernel, module) {
  // Plans and results may live until the interpreter ends; that is no leak.
  nb::set_leak_warnings(false);
  python::ImportNumPy();
  // The members of the first three are the words that a spec has.
  nb::enum_<Combiner>(module, "Combiner")
      .value("sum", Combiner::kSum)
      .value("mean", Combiner::kMean)
      .value("sqrtn", Combiner::kSqrtn);
  nb::enum_<Truncate>(module, "Truncate")
      .value("error", Truncate::kError)
      .value("keep_first", Truncate::kKeepFirst)
      .value("keep_last", Truncate::kKeepLast);
  nb::enum_<OnInvalid>(module, "OnInvalid")
      .value("error", OnInvalid::kError)
      .value("drop", OnInvalid::kDrop)
      .value("mod", OnInvalid::kMod);
  nb::enum_<Padding>(module, "Padding")
      .value("NONE", Padding::kNone)
      .value("NON_NEGATIVE", Padding::kNonNegative)
      .value("NEGATIVE", Padding::kNegative);
  nb::enum_<Status>(module, "Status")
      .value("BAD_SETUP", Status::kBadSetup)
      .value("BAD_OFFSETS", Status::kBadOffsets)
      .value("BAD_VALUE", Status::kBadValue)
      .value("BAD_GAIN", Status::kBadGain)
      .value("TOO_LARGE", Status::kTooLarge);
  nb::enum_<Path>(module, "Path")
      .value("PORTABLE", Path::kPortable)
      .value("AVX2", Path::kAvx2)
      .value("AVX512", Path::kAvx512);
  module.attr("ALIGNMENT") = kAlignment;
  module.attr("NUM_BUCKETS") = kNumBuckets;
  nb::class_<Setup>(module, "Setup")
      .def("__init__",
           [](Setup* setup, uint32_t cores, uint32_t per_core, uint32_t shards, bool contiguous,
              bool drop) { new (setup) Setup{{}, cores, per_core, shards, contiguous, drop}; })
      .def("add_stack", AddStack)
      .def("add_feature", AddFeature)
      .def("place_buffers", PlaceBuffers)
      .def("lay_out_blocks",
           [](Setup& setup, uint32_t max_minibatches) {
             LayOutBlocks(setup, max_minibatches);
             return Places(setup, setup.core_stride);
           })
      .def("to_numbers", ToNumbers)
      .def("takes", Takes)
      .def("buffers_in", python::BuffersIn)
      .def("stats_of", python::StatsOf)
      .def("run", Run, "inputs"_a, "mask"_a.none(), "output"_a.none(), "fill_tails"_a,
           "with_loads"_a, "cuts"_a, "find_reach"_a, "num_threads"_a, "memory_limit"_a, "path"_a);
  module.def("fewest_cuts", Cuts);
  module.def("allocate", python::NewBlock);
  module.def("widest_path", WidestPath);
}

}  // namespace tpuinput
