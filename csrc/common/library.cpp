// What the library says about itself.
#include <c10/util/Exception.h>

#include <torch/version.h>

#include <string_view>

// For `python -m torch_ops`.
extern "C" [[gnu::visibility("default")]] const char* const torch_ops_compiler = __VERSION__;

namespace torch_ops {

// See torch_ops.h, whose functions have the names of our namespaces.
[[gnu::visibility("default")]] void initialize(const char* torch_version) {
  TORCH_CHECK(std::string_view(torch_version) == TORCH_VERSION, "torch_ops was compiled for torch ",
              TORCH_VERSION, ", but this program for torch ", torch_version);
}

}  // namespace torch_ops
