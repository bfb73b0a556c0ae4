#include "common/call.h"

namespace torch_ops {
namespace {

bool returns_a_list(const c10::OperatorHandle& op) {
  const auto& returns = op.schema().returns();
  return returns.size() == 1 && returns[0].type()->kind() == c10::TypeKind::ListType;
}

}  // namespace

Call Call::pop(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  return {op, torch::jit::pop(stack, op.schema().arguments().size())};
}

size_t Call::position(std::string_view name) const {
  const auto& all = op.schema().arguments();
  const auto found =
      std::find_if(all.begin(), all.end(), [&](const auto& one) { return one.name() == name; });
  TORCH_INTERNAL_ASSERT(found != all.end(), op.schema().name(), " has no argument ", name);
  return found - all.begin();
}

Tensor Call::tensor(std::string_view name) const {
  const c10::IValue& value = (*this)[name];
  return value.isNone() ? Tensor() : value.toTensor();
}

Call Call::with(std::string_view name, const c10::IValue& value) const {
  Call copy = *this;
  const bool is_none = value.isTensor() && !value.toTensor().defined();
  copy.arguments[position(name)] = is_none ? c10::IValue() : value;
  return copy;
}

Tensors Call::run() const {
  torch::jit::Stack stack = arguments;
  op.callBoxed(stack);
  return results_from(stack);
}

Tensors Call::results_from(const torch::jit::Stack& stack) const {
  if (returns_a_list(op)) return stack.back().toTensorVector();
  Tensors results;
  for (const c10::IValue& value : torch::jit::last(stack, op.schema().returns().size()))
    results.push_back(value.toTensor());
  return results;
}

void Call::push_results(Tensors results, torch::jit::Stack& stack) const {
  if (returns_a_list(op)) return stack.push_back(std::move(results));
  for (Tensor& result : results) stack.emplace_back(std::move(result));
}

}  // namespace torch_ops
