// The Python module: it builds setups, releases the GIL, and calls Pack.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <vector>

#include "arrays.h"
#include "block.h"
#include "core_blocks.h"
#include "layout.h"
#include "pack.h"

namespace nb = nanobind;

namespace tpuinput {
namespace {

void Require(bool condition) {
  if (!condition) throw nb::type_error("The kernel was given arrays that do not fit each other.");
}

bool Takes(const Setup& setup, nb::handle inputs) {
  Request request;
  return python::ReadInputs(setup, inputs, request);
}

bool Fits(const Setup& setup, const Result& result) {
  bool fits = true;
  for (size_t i = 0; i < result.stats.size(); ++i) {
    const Stats& s = result.stats[i];
    fits &= s.max_ids <= setup.stacks[i].max_ids &&
            s.max_unique_ids <= setup.stacks[i].max_unique_ids && s.over_buffer == 0;
  }
  return fits;
}

nb::tuple Outcome(const Setup& setup, const Result& result, nb::handle loads) {
  return nb::make_tuple(result.status == Status::kOk ? nb::none() : nb::cast(result.status),
                        result.stack, python::NewCounts(result.stats), Fits(setup, result),
                        nb::bytes(result.max_ends.data(), result.max_ends.size()), loads);
}

// Each step is a `KernelInput` of `kernel_caller.py`. The GIL is released once for all of them.
nb::list Run(const Setup& setup, const nb::list& steps, bool with_loads, uint64_t cuts,
             bool find_max_ends, uint64_t memory_limit, Path path) {
  std::vector<Request> requests(steps.size());
  std::vector<Loads> loads(steps.size());
  std::vector<nb::object> load_arrays(steps.size(), nb::none());
  for (size_t i = 0; i < requests.size(); ++i) {
    const auto step = nb::cast<nb::tuple>(steps[i]);
    Request& request = requests[i];
    Require(step.size() == 6 && python::ReadInputs(setup, step[1], request));
    python::ReadMaskAndOutput(step[2], step[4], request);
    if (with_loads) load_arrays[i] = python::NewLoads(setup, loads[i]), request.loads = &loads[i];
    request.num_threads = nb::cast<uint32_t>(step[3]);
    request.fill_tails = nb::cast<bool>(step[5]);
    request.cuts = cuts;
    request.find_max_ends = find_max_ends;
    request.memory_limit = memory_limit;
    request.path = path;
  }
  std::vector<Result> results;
  {
    nb::gil_scoped_release release;
    for (const Request& request : requests) results.push_back(Pack(setup, request));
  }
  nb::list outcomes;
  for (size_t i = 0; i < results.size(); ++i) {
    outcomes.append(Outcome(setup, results[i], load_arrays[i]));
  }
  return outcomes;
}

// `kinds` has the stacks' names, and Buffers, Stats, IdBatch and `held_by` of Python.
nb::object PackPlain(const Setup& setup, const nb::list& leaves, uint64_t words,
                     const nb::tuple& kinds, bool with_loads, uint32_t num_threads,
                     uint64_t memory_limit, Path path) {
  Request request;
  nb::list held;
  if (4 * words > memory_limit || !python::ReadLeaves(leaves, kinds[3], kinds[4], held, request)) {
    return nb::none();
  }
  const nb::object block = python::NewBlock(words, false);
  python::ReadMaskAndOutput(nb::none(), block, request);
  Loads loads;
  const nb::object load_arrays =
      with_loads ? nb::object(python::NewLoads(setup, loads)) : nb::none();
  if (with_loads) request.loads = &loads;
  request.num_threads = num_threads;
  request.memory_limit = memory_limit;
  request.path = path;
  Result result;
  {
    nb::gil_scoped_release release;
    result = Pack(setup, request);
  }
  if (result.status != Status::kOk || !(setup.drop || Fits(setup, result))) return nb::none();
  const auto names = nb::cast<nb::list>(kinds[0]);
  const nb::object counts = python::NewCounts(result.stats);
  return nb::make_tuple(python::BuffersIn(setup, block, names, kinds[1]),
                        python::StatsOf(setup, counts, counts, names, kinds[2]), load_arrays);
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
      .def("pack_plain", PackPlain)
      .def("run", Run);
  nb::class_<Reservation>(module, "Reservation").def(nb::init<size_t>());
  module.def("fewest_cuts", Cuts);
  module.def("allocate", python::NewBlock);
  module.def("widest_path", WidestPath);
}

}  // namespace tpuinput
