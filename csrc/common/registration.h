// What the registrations of all families share.
#pragma once

#include <torch/library.h>

#include <cstring>
#include <string>

#include "common/host.h"

namespace torch_ops {

// Declares an operator and returns its name.
inline std::string declare(torch::Library& library, const char* schema) {
  library.def(schema, {at::Tag::pt2_compliant_tag});
  return {schema, std::strchr(schema, '(')};
}

// Declares an operator whose one function serves CPU, CUDA and Meta. The function checks its
// arguments, allocates the outputs, returns them if they are meta tensors, and otherwise launches.
template <class Function>
void define(torch::Library& library, const char* schema, Function function) {
  const std::string name = declare(library, schema);
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    library.impl(name.c_str(), torch::dispatch(key, function));
  }
}

// Declares an operator that is made of dispatcher calls, and gets its gradient and shapes from
// them.
template <class Function>
void define_composite(torch::Library& library, const char* schema, Function function) {
  library.impl(declare(library, schema).c_str(),
               torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, function));
}

// Registers a function for autocast on both devices. It casts, and calls the operator again under
// NoAutocast.
template <class Function>
void impl_autocast(torch::Library& library, const char* name, Function function) {
  for (const auto key : {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}) {
    library.impl(name, torch::dispatch(key, function));
  }
}

// What autocast makes of an argument: other devices, float64 and integers are left alone.
Tensor to_autocast_type(const Tensor& tensor);
Tensor to_float32(const Tensor& tensor);
inline OptionalTensor to_float32(const OptionalTensor& tensor) {
  return tensor ? OptionalTensor(to_float32(*tensor)) : std::nullopt;
}

struct NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset};
};

}  // namespace torch_ops
