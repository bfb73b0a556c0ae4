// One call of an operator with its arguments boxed, as the rules of autograd.h see it.
#pragma once

#include <string_view>
#include <tuple>
#include <vector>

#include "common/host.h"

namespace torch_ops {

using Tensors = std::vector<Tensor>;

struct Call {
  c10::OperatorHandle op;
  torch::jit::Stack arguments;  // in the order of the schema

  // Takes the arguments off the dispatcher's stack.
  static Call pop(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  size_t position(std::string_view name) const;
  const c10::IValue& operator[](std::string_view name) const { return arguments[position(name)]; }

  // Undefined if the argument is None.
  Tensor tensor(std::string_view name) const;

  // A copy with one argument replaced. An undefined tensor stands for None.
  Call with(std::string_view name, const c10::IValue& value) const;

  // Through the dispatcher. The results are listed one by one, also those of a Tensor[].
  Tensors run() const;
  Tensor run_one() const { return run().front(); }

  // Between that list and the dispatcher's stack.
  Tensors results_from(const torch::jit::Stack& stack) const;
  void push_results(Tensors results, torch::jit::Stack& stack) const;
};

// An operator with many arguments has a struct of them, whose fields() ties them in the order of
// the schema. These three turn such a struct into a call and back.
template <class Arguments>
Call boxed(const c10::OperatorHandle& op, Arguments arguments) {
  Call call{op, {}};
  call.arguments.reserve(op.schema().arguments().size());
  std::apply([&](auto&... field) { (call.arguments.emplace_back(std::move(field)), ...); },
             arguments.fields());
  return call;
}

template <class Arguments>
Arguments unboxed(const Call& call) {
  Arguments arguments;
  auto value = call.arguments.begin();
  std::apply([&]<class... Field>(Field&... field) { ((field = (value++)->to<Field>()), ...); },
             arguments.fields());
  return arguments;
}

template <class Arguments, Tensors (*kFunction)(const Arguments&)>
void boxed_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call = Call::pop(op, *stack);
  call.push_results(kFunction(unboxed<Arguments>(call)), *stack);
}

inline c10::OperatorHandle find_boxed_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

}  // namespace torch_ops
