// What the autograd.cpp of every family needs.
#pragma once

#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace torch_ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// An absent argument is saved as an undefined tensor.
inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

template <class Function, class Out, class... Args>
auto apply_with_signature(Out (* /*forward*/)(AutogradContext*, Args...)) {
  return +[](Args... args) -> Out { return Function::apply(args...); };
}

// Registers a torch::autograd::Function whose forward takes the operator's arguments. Every call
// goes through it, also when nothing requires a gradient: that is what makes forward mode raise.
template <class Function>
void impl_autograd(torch::Library& library, const char* name) {
  library.impl(name, apply_with_signature<Function>(&Function::forward));
}

}  // namespace torch_ops
