#include "common/autograd.h"

#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/variable.h>

namespace torch_ops {
namespace {

namespace autograd = torch::autograd;

// Forward mode has one level; torch.func nests it by wrapping tensors.
constexpr uint64_t kLevel = 0;

bool is_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}
bool needs_gradient(const c10::IValue& value) {
  return is_tensor(value) && value.toTensor().requires_grad();
}
bool has_tangent(const c10::IValue& value) {
  return is_tensor(value) && value.toTensor()._fw_grad(kLevel).defined();
}

void accumulate(Tensor& total, const Tensor& part) {
  total = total.defined() ? total + part : part;
}

// It has an edge for each argument of the schema, tensor or not, so positions need no translating.
class OperatorNode : public autograd::Node {
 public:
  OperatorNode(const Call& call, Rules rules)
      : call_(call), rules_(rules), shapes_(call.arguments.size()), saved_(shapes_.size()) {
    for (size_t i = 0; i < shapes_.size(); ++i) {
      const c10::IValue& value = call.arguments[i];
      add_next_edge(needs_gradient(value) ? autograd::impl::gradient_edge(value.toTensor())
                                          : autograd::Edge());
      if (!is_tensor(value)) continue;
      const Tensor& tensor = value.toTensor();
      shapes_[i] = {c10::SymDimVector(tensor.sym_sizes()), tensor.options()};
      if (rules.saves == nullptr || rules.saves(call, call.op.schema().arguments()[i].name()))
        saved_[i] = autograd::SavedVariable(tensor, false);
      call_.arguments[i] = {};
    }
  }

  void save_results(const Call& call, const Tensors& results) {
    const auto& returns = call.op.schema().returns();
    results_.resize(returns.size());
    for (size_t i = 0; rules_.saves != nullptr && i < returns.size(); ++i) {
      if (rules_.saves(call, returns[i].name()))
        results_[i] = autograd::SavedVariable(results[i], true);
    }
  }

  std::string name() const override { return call_.op.schema().name() + "_backward"; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (autograd::SavedVariable& saved : saved_) saved.reset_data();
    for (autograd::SavedVariable& saved : results_) saved.reset_data();
  }

 private:
  Tensors apply(Tensors&& grads) override {
    const std::scoped_lock lock(mutex_);
    Tensors totals(saved_.size());
    if (std::none_of(grads.begin(), grads.end(), [](const Tensor& x) { return x.defined(); }))
      return totals;
    Backward b{call_, shapes_, std::move(grads), {}, {}, std::move(totals)};
    for (const autograd::SavedVariable& saved : results_)
      b.results.push_back(saved.unpack(getptr()));
    for (size_t i = 0; i < saved_.size(); ++i) {
      if (Tensor tensor = saved_[i].unpack(); tensor.defined()) b.arguments[i] = std::move(tensor);
      b.needs.push_back(task_should_compute_output(i));
    }
    // The types are those that autocast gave the forward call.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    rules_.backward(b);
    return std::move(b.totals);
  }

  Call call_;  // without its tensors
  Rules rules_;
  std::vector<Backward::Shape> shapes_;
  std::vector<autograd::SavedVariable> saved_;
  std::vector<autograd::SavedVariable> results_;
};

// torch 2.11 holds nodes by shared_ptr, with a deleter that does not recurse down a long graph.
// Later releases hold them by intrusive_ptr.
template <class Node = OperatorNode>
auto make_node(const Call& call, Rules rules) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(call, rules);
  } else {
    return std::shared_ptr<Node>(new Node(call, rules), [](Node* node) { deleteNode(node); });
  }
}

void set_tangents(const Call& call, const Tensors& results, Rules rules) {
  Forward f{call, results, Tensors(call.arguments.size()), Tensors(results.size())};
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    if (!has_tangent(call.arguments[i])) continue;
    const Tensor& dual = call.arguments[i].toTensor();
    f.tangents[i] = dual._fw_grad(kLevel);
    f.arguments[i] = dual._fw_primal(kLevel);
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  rules.forward(f);
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].is_floating_point()) continue;
    const Tensor& total = f.totals[i];
    results[i]._set_fw_grad(total.defined() ? total : at::zeros_like(results[i]), kLevel, false);
  }
}

class AutogradKernel : public c10::OperatorKernel {
 public:
  explicit AutogradKernel(Rules rules) : rules_(rules) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const auto run = [&] {
      const at::AutoDispatchBelowADInplaceOrView below;
      op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    };
    const auto given = torch::jit::last(*stack, op.schema().arguments().size());
    const bool records =
        at::GradMode::is_enabled() && std::any_of(given.begin(), given.end(), needs_gradient);
    const bool is_dual = std::any_of(given.begin(), given.end(), has_tangent);
    if (!records && !is_dual) return run();

    const Call call{op, given.vec()};
    run();
    const Tensors results = call.results_from(*stack);
    if (std::none_of(results.begin(), results.end(), std::mem_fn(&Tensor::is_floating_point)))
      return;
    decltype(make_node(call, rules_)) node;
    if (records) {
      node = make_node(call, rules_);
      for (const Tensor& result : results)
        autograd::set_history(result.is_floating_point() ? result : Tensor(), node);
    }
    if (is_dual) set_tangents(call, results, rules_);
    if (records) node->save_results(call, results);
  }

 private:
  Rules rules_;
};

}  // namespace

void Backward::add(std::string_view name, const Tensor& part) {
  const size_t i = position(name);
  const at::TensorOptions& wanted = shapes[i].options;
  const bool fits = part.dtype() == wanted.dtype() && part.device() == wanted.device();
  accumulate(totals[i], fits ? part : part.to(wanted));
}

Tensor Forward::tangent_or_zeros(std::string_view name) const {
  return tangent(name).defined() ? tangent(name) : at::zeros_like(tensor(name));
}

void Forward::add(const Tensor& part, size_t result) {
  accumulate(totals[result], part.to(results[result].scalar_type()).expand_as(results[result]));
}

void impl_autograd(torch::Library& library, const char* name, Rules rules) {
  library.impl(name, torch::dispatch(c10::DispatchKey::Autograd,
                                     torch::CppFunction::makeFromBoxedFunctor(
                                         std::make_unique<AutogradKernel>(rules))));
}

void linear_forward(Forward& f) {
  for (size_t i = 0; i < f.arguments.size(); ++i) {
    if (f.tangents[i].defined())
      f.add(f.with(f.op.schema().arguments()[i].name(), f.tangents[i]).run_one());
  }
}

}  // namespace torch_ops
