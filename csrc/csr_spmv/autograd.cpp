// u^T A v is linear in u, v and the values. Its derivatives by them are A v, A^T u and the sampled
// product of u and v, so the gradients of each are the other two, to any order.
#include "common/autograd.h"

#include <torch/csrc/autograd/variable.h>

#include "csr_spmv/ops.h"

namespace torch_ops::csr_spmv {
namespace {

// Solvers update x in place, which must not spoil a gradient that has no use for it.
bool product_saves(const Call& call, std::string_view name) {
  if (name == "x" || name == "values")
    return call.tensor(name == "x" ? "values" : "x").requires_grad();
  return !name.empty() && name != "bias";
}

void product_backward(Backward& b) {
  const Tensor& grad = b.grads[0];
  const bool transposed = b["transposed"].toBool();
  if (b.wants("values")) {
    const Tensor x = b.tensor("x");
    b.add("values", call::sddmm(b.tensor("crow_indices"), b.tensor("col_indices"),
                                transposed ? x : grad, transposed ? grad : x, b["planned"].toBool(),
                                b["fixed"].toBool() || b["constant"].toBool()));
  }
  if (b.wants("bias")) b.add("bias", grad);
  if (b.wants("x"))
    b.add("x", b.with("x", grad).with("transposed", !transposed).with("check", false).run_one());
}

void product_forward(Forward& f) {
  const Call unchecked = f.with("check", false).with("bias", Tensor());
  if (f.tangent("bias").defined()) f.add(f.tangent("bias"));
  if (f.tangent("x").defined()) f.add(unchecked.with("x", f.tangent("x")).run_one());
  if (f.tangent("values").defined())
    f.add(unchecked.with("values", f.tangent("values")).with("constant", false).run_one());
}

void sddmm_backward(Backward& b) {
  const auto product = [&](const char* other, bool transposed) {
    return call::product({b.tensor("crow_indices"), b.tensor("col_indices"), b.grads[0],
                          b.tensor(other), b.shape("by_column").sizes[0], transposed,
                          b["planned"].toBool(), false, false, b["fixed"].toBool()});
  };
  if (b.wants("by_row")) b.add("by_row", product("by_column", false));
  if (b.wants("by_column")) b.add("by_column", product("by_row", true));
}

// Like torch's own functions with out=, it refuses to be part of a graph, and counts as a change to
// y.
void product_into_autograd(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call = Call::pop(op, *stack);
  for (const char* name : {"y", "values", "x"}) {
    const Tensor tensor = call.tensor(name);
    TORCH_CHECK(
        !(at::GradMode::is_enabled() && tensor.requires_grad()) && !tensor._fw_grad(0).defined(),
        "the derivative of matmul_into is not implemented, but y, x or the values need one. Use A "
        "@ x, or torch.no_grad()");
  }
  torch::autograd::impl::bump_version(call.tensor("y"));
  const at::AutoDispatchBelowADInplaceOrView below;
  call.run();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  impl_autograd(library, "_csr_product", {product_saves, product_backward, product_forward});
  impl_autograd(library, "_csr_sample", {nullptr, sddmm_backward, linear_forward});
  impl_autograd(library, "_csr_plan", {});
  library.impl(
      "_csr_product_into",
      torch::dispatch(c10::DispatchKey::Autograd,
                      torch::CppFunction::makeFromBoxedFunction<&product_into_autograd>()));
}

}  // namespace torch_ops::csr_spmv
