// A product is linear in each of its scales, so the gradient of one is the product without it.
#include "common/autograd.h"

#include <ATen/ExpandUtils.h>

#include "common/registration.h"
#include "quantized/ops.h"

namespace torch_ops::quantized {
namespace {

Tensor reduced_like(const Tensor& gradient, const Tensor& input) {
  return at::sum_to(gradient, input.sym_sizes()).to(input.options());
}

// The values of 8- or 4-bit rows, less their zero points.
Tensor steps_of(const Tensor& packed, int64_t bits, const OptionalTensor& zero_point,
                const c10::SymInt& group, const c10::SymInt& length, at::ScalarType type) {
  Tensor values = (bits == 4 ? unpack_int4(packed, length) : packed).to(type);
  if (!zero_point) return values;
  return values -
         (zero_point->dim() == 0 ? *zero_point : spread_groups(*zero_point, group, length));
}

// For a scale [N, groups], from the gradient [M, N] and the real values of a, [M, K].
Tensor by_group(const Tensor& grad, const Tensor& a, const Tensor& b_steps,
                const c10::SymInt& group) {
  const Tensor terms = grad.t().mm(a) * b_steps;
  return group > 0 ? split_groups(terms, fitted_group(group, terms.sym_size(-1))).sum(-1)
                   : terms.sum(-1, true);
}

struct Product : torch::autograd::Function<Product> {
  // Autograd finds the inputs among the arguments, so they are passed once more beside `p`.
  template <class... Inputs>
  static Tensor forward(AutogradContext* context, const QuantizedProduct& p,
                        const Inputs&... /*inputs*/) {
    const at::AutoDispatchBelowADInplaceOrView below;
    const auto saved = [](const OptionalTensor& x) { return x.value_or(Tensor()); };
    context->save_for_backward({saved(p.a_scale), saved(p.b_scale), saved(p.bias), p.a, p.b,
                                saved(p.c), saved(p.a_zero_point), saved(p.b_zero_point)});
    context->saved_data["options"] =
        c10::ivalue::Tuple::create({p.a_bits, p.b_bits, p.length, p.group, p.dot});
    return call::inner_products(p);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast;
    const variable_list s = context->get_saved_variables();
    const std::vector<c10::IValue> options =
        context->saved_data["options"].toTupleRef().elements().vec();
    const Tensor grad = to_float32(grads[0]);
    const QuantizedProduct p{s[3],
                             s[4],
                             if_defined(s[5]),
                             if_defined(s[0]),
                             if_defined(s[1]),
                             {},
                             if_defined(s[6]),
                             if_defined(s[7]),
                             options[0].toInt(),
                             options[1].toInt(),
                             options[2].toSymInt(),
                             options[3].toSymInt(),
                             options[4].toBool(),
                             grad.scalar_type()};
    const auto without = [&](OptionalTensor QuantizedProduct::* scale) {
      QuantizedProduct rest = p;
      rest.*scale = std::nullopt;
      return grad * call::inner_products(rest);
    };
    // Absent inputs have no number in needs_input_grad. `a` comes first, so that there is one.
    size_t number = 1;
    const auto needs = [&](int input) {
      return s[input].defined() && context->needs_input_grad(number++);
    };
    variable_list out(5);
    if (needs(0)) out[2] = reduced_like(without(&QuantizedProduct::a_scale), s[0]);
    if (needs(1)) {
      const auto steps = [&](const Tensor& x, int64_t bits, const OptionalTensor& zero_point) {
        return steps_of(x, bits, zero_point, p.group, p.length, grad.scalar_type());
      };
      const Tensor scaled = p.a_scale ? (grad * s[0]).to(grad.scalar_type()) : grad;
      out[3] = reduced_like(p.group > 0 ? by_group(scaled, steps(p.a, p.a_bits, p.a_zero_point),
                                                   steps(p.b, 4, p.b_zero_point), p.group)
                                        : without(&QuantizedProduct::b_scale).t(),
                            s[1]);
    }
    if (needs(2)) out[4] = reduced_like(grad.t(), s[2]);
    return out;
  }
};

Tensor product_autograd(const QuantizedProduct& p) {
  return Product::apply(p, p.a, p.a_scale, p.b_scale, p.bias);
}

// The gradients of a float layer with the same weight: they pass straight through the rounding of
// x.
struct Linear : torch::autograd::Function<Linear> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const Tensor& scale, const OptionalTensor& bias, int64_t bits,
                        int64_t group) {
    const at::AutoDispatchBelowADInplaceOrView below;
    Tensor out = call::quantized_linear(x, weight, scale, bias, bits, group);
    context->save_for_backward(
        {scale.requires_grad() ? x : Tensor(), weight, scale, bias.value_or(Tensor())});
    context->saved_data["options"] = std::tuple{bits, group, x.sym_size(1)};
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const Tensor &x = saved[0], &scale = saved[2], &bias = saved[3], &grad = grads[0];
    const std::vector<c10::IValue> options =
        context->saved_data["options"].toTupleRef().elements().vec();
    const c10::SymInt group = options[1].toInt();
    const c10::SymInt length = options[2].toSymInt();
    const auto steps = [&] {
      return steps_of(saved[1], options[0].toInt(), {}, group, length,
                      accumulation_type(grad.scalar_type()));
    };
    variable_list out(6);
    if (context->needs_input_grad(0))
      out[0] = grad.mm((steps() * spread_groups(scale, group, length)).to(grad.scalar_type()));
    if (context->needs_input_grad(2))
      out[2] = reduced_like(by_group(to_float32(grad), to_float32(x), steps(), group), scale);
    if (bias.defined() && context->needs_input_grad(3))
      out[3] = reduced_like(to_float32(grad), bias);
    return out;
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  library.impl("_inner_products", &with_flat_product<product_autograd>);
  impl_autograd<Linear>(library, "_quantized_linear");
  // These have only integers.
  for (const char* name : {"hamming_topk", "pack_int4"})
    library.impl(name, torch::CppFunction::makeFallthrough());
}

}  // namespace torch_ops::quantized
