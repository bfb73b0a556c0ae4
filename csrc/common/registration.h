// What the registrations of all families share.
#pragma once

#include <torch/library.h>

#include <cstring>
#include <string>

#include "common/call.h"

namespace torch_ops {

inline constexpr std::array kBackends = {c10::DispatchKey::CPU, c10::DispatchKey::CUDA,
                                         c10::DispatchKey::Meta};

// Declares an operator and returns its name.
inline std::string declare(torch::Library& library, const char* schema) {
  library.def(schema, {at::Tag::pt2_compliant_tag});
  return {schema, std::strchr(schema, '(')};
}

// Stands for a function of a struct of the arguments, wherever a function is registered: see
// call.h.
template <class Arguments, Tensors (*kFunction)(const Arguments&)>
struct Boxed {};

template <class Function>
void impl_for(torch::Library& library, const char* name, c10::DispatchKey key, Function function) {
  library.impl(name, torch::dispatch(key, function));
}

template <class Arguments, Tensors (*kFunction)(const Arguments&)>
void impl_for(torch::Library& library, const char* name, c10::DispatchKey key,
              Boxed<Arguments, kFunction> /*function*/) {
  library.impl(
      name,
      torch::dispatch(
          key, torch::CppFunction::makeFromBoxedFunction<&boxed_kernel<Arguments, kFunction>>()));
}

// Declares an operator whose one function serves CPU, CUDA and Meta. The function checks its
// arguments, allocates the outputs, returns them if they are meta tensors, and otherwise launches.
template <class Function>
void define(torch::Library& library, const char* schema, Function function) {
  const std::string name = declare(library, schema);
  for (const auto key : kBackends) impl_for(library, name.c_str(), key, function);
}

// Declares an operator that is made of dispatcher calls, and gets its derivatives, batching and
// shapes from them.
template <class Function>
void define_composite(torch::Library& library, const char* schema, Function function) {
  const std::string name = declare(library, schema);
  for (const auto key : {c10::DispatchKey::CompositeImplicitAutograd,
                         c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    impl_for(library, name.c_str(), key, function);
  }
}

// Registers a function for autocast on both devices. It casts, and calls the operator again under
// NoAutocast.
template <class Function>
void impl_autocast(torch::Library& library, const char* name, Function function) {
  for (const auto key : {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}) {
    impl_for(library, name, key, function);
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
