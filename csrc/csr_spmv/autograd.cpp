// u^T A v is linear in u, v and the values. Its derivatives by them are A v, A^T u and the sampled
// product of u and v, so the gradients of each are the other two, to any order.
#include "common/autograd.h"

#include "csr_spmv/ops.h"

namespace torch_ops::csr_spmv {
namespace {

struct CsrProduct : torch::autograd::Function<CsrProduct> {
  static Tensor forward(AutogradContext* context, const Tensor& crow_indices,
                        const Tensor& col_indices, const Tensor& values, const Tensor& x,
                        c10::SymInt columns, bool transposed, bool planned, bool constant,
                        bool check) {
    const at::AutoDispatchBelowADInplaceOrView below;
    // Solvers update x in place, which must not spoil a gradient that has no use for it.
    context->save_for_backward({crow_indices, col_indices, x.requires_grad() ? values : Tensor(),
                                values.requires_grad() ? x : Tensor()});
    context->saved_data["columns"] = columns;
    context->saved_data["flags"] = std::array{transposed, planned, constant};
    return call::csr_product(crow_indices, col_indices, values, x, std::move(columns), transposed,
                             planned, constant, check);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor &values = saved[2], &x = saved[3], &grad = grads[0];
    const auto [transposed, planned, constant] =
        context->saved_data["flags"].to<std::array<bool, 3>>();
    variable_list out(9);
    if (context->needs_input_grad(2))
      out[2] = call::csr_sample(saved[0], saved[1], transposed ? x : grad, transposed ? grad : x,
                                planned);
    if (context->needs_input_grad(3))
      out[3] = call::csr_product(saved[0], saved[1], values, grad,
                                 context->saved_data["columns"].toSymInt(), !transposed, planned,
                                 constant, false);
    return out;
  }
};

struct CsrSample : torch::autograd::Function<CsrSample> {
  static Tensor forward(AutogradContext* context, const Tensor& crow_indices,
                        const Tensor& col_indices, const Tensor& by_row, const Tensor& by_column,
                        bool planned) {
    const at::AutoDispatchBelowADInplaceOrView below;
    context->save_for_backward({crow_indices, col_indices, by_row, by_column});
    context->saved_data["planned"] = planned;
    return call::csr_sample(crow_indices, col_indices, by_row, by_column, planned);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto product = [&](const Tensor& x, bool transposed) {
      return call::csr_product(saved[0], saved[1], grads[0], x, saved[3].sym_size(0), transposed,
                               context->saved_data["planned"].toBool(), false, false);
    };
    variable_list out(5);
    if (context->needs_input_grad(2)) out[2] = product(saved[3], false);
    if (context->needs_input_grad(3)) out[3] = product(saved[2], true);
    return out;
  }
};

// Like torch's own functions with out=, it refuses to be part of a graph, and counts as a change to
// y.
void product_into_autograd(const Tensor& y, const Tensor& crow_indices, const Tensor& col_indices,
                           const Tensor& values, const Tensor& x, c10::SymInt columns,
                           bool transposed, bool constant, double alpha, double beta) {
  for (const Tensor* tensor : {&y, &values, &x}) {
    TORCH_CHECK(
        !(at::GradMode::is_enabled() && tensor->requires_grad()) && !tensor->_fw_grad(0).defined(),
        "the derivative of matmul_into is not implemented, but y, x or the values need one. Use A "
        "@ x, or torch.no_grad()");
  }
  static const auto op = find_op<decltype(product_into_autograd)>("torch_ops::_csr_product_into");
  torch::autograd::impl::bump_version(y);
  const at::AutoDispatchBelowADInplaceOrView below;
  op.call(y, crow_indices, col_indices, values, x, std::move(columns), transposed, constant, alpha,
          beta);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  impl_autograd<CsrProduct>(library, "_csr_product");
  impl_autograd<CsrSample>(library, "_csr_sample");
  library.impl("_csr_product_into", &product_into_autograd);
}

}  // namespace torch_ops::csr_spmv
