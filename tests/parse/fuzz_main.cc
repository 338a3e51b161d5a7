// Runs the fuzz target without libFuzzer. Each input on stdin is a byte of length, then its bytes.

#include <cstdint>
#include <cstdio>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size);

int main() {
  int count = 0;
  for (int size; (size = std::getchar()) != EOF; ++count) {
    std::vector<uint8_t> input(size);  // Of the exact size, so that a read past the end is seen.
    for (uint8_t& byte : input) byte = std::getchar();
    LLVMFuzzerTestOneInput(input.data(), input.size());
  }
  std::printf("%d inputs\n", count);
}
