// torch_ops._build_info: what the library was built for. It links no torch, so the loader can read
// it before it risks loading a library that was made for another release.
#include <pybind11/pybind11.h>

#define SPELL(...) #__VA_ARGS__
#define TEXT(...) SPELL(__VA_ARGS__)

PYBIND11_MODULE(_build_info, module) {
  module.attr("torch") = TEXT(BUILT_FOR_TORCH);
  module.attr("cuda") = TEXT(BUILT_FOR_CUDA);
  module.attr("architectures") = TEXT(BUILT_FOR_ARCHITECTURES);
}
