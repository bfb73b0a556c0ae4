// For C++ programs that link libtorch_ops.so. The operators register themselves when it is loaded.
#pragma once

#include <torch/version.h>

namespace torch_ops {

// Call this once. It gives the linker a reason to keep the library under --as-needed, and it throws
// if the program and the library were compiled for different releases of torch.
[[gnu::visibility("default")]] void initialize(const char* torch_version = TORCH_VERSION);

}  // namespace torch_ops
