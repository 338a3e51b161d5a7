// Stands in for TensorFlow's C API, so that the op itself can run under sanitizers and a fuzzer.
#pragma once

#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "c_api.h"

namespace tpuinput::tf {

struct Status {
  Code code = kOk;
  std::string message;
};

struct Tensor {
  DataType type;
  std::vector<int64_t> shape;
  std::shared_ptr<void> data;
};

struct Construction {
  std::map<std::string, std::vector<int64_t>> numbers;
  std::vector<std::string> sentences;
  Status status;
};

struct Context {
  std::vector<Tensor> inputs;
  Tensor output;
  Status status;
};

// Builds the op for a node and runs it once. The context gets the status of whichever failed.
void RunOp(Construction node, Context& context);

}  // namespace tpuinput::tf
