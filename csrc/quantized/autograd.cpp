// A product is linear in each of its scales, so the gradient of one is the product without it.
#include "common/autograd.h"

#include <ATen/ExpandUtils.h>

#include "common/registration.h"
#include "quantized/ops.h"

namespace torch_ops::quantized {
namespace {

// For an argument that was broadcast.
void add_reduced(Backward& b, const char* name, const Tensor& gradient) {
  b.add(name, at::sum_to(gradient, c10::SymIntArrayRef(b.shape(name).sizes)));
}

// The values of 8- or 4-bit rows, less their zero points.
Tensor steps_of(const Tensor& packed, int64_t bits, const OptionalTensor& zero_point,
                const c10::SymInt& group, const c10::SymInt& length, at::ScalarType type) {
  Tensor values = (bits == 4 ? unpack_int4(packed, length) : packed).to(type);
  if (!zero_point) return values;
  const Tensor zero = zero_point->to(type);
  return values - (zero.dim() == 0 ? zero : spread_groups(zero, group, length));
}

// For a scale [N, groups], from the gradient [M, N] and the real values of a, [M, K].
Tensor by_group(const Tensor& grad, const Tensor& a, const Tensor& b_steps,
                const c10::SymInt& group) {
  const Tensor terms = grad.t().mm(a) * b_steps;
  return group > 0 ? split_groups(terms, fitted_group(group, terms.sym_size(-1))).sum(-1)
                   : terms.sum(-1, true);
}

void product_backward(Backward& b) {
  const Tensor grad = to_float32(b.grads[0]);
  auto p = unboxed<QuantizedProduct>(b);
  p.bias = std::nullopt;
  p.out_dtype = grad.scalar_type();
  const auto without = [&](OptionalTensor QuantizedProduct::* scale) {
    QuantizedProduct rest = p;
    rest.*scale = std::nullopt;
    return grad * call::inner_products(rest);
  };
  if (b.wants("a_scale")) add_reduced(b, "a_scale", without(&QuantizedProduct::a_scale));
  if (b.wants("b_scale")) {
    const auto steps = [&](const Tensor& x, int64_t bits, const OptionalTensor& zero_point) {
      return steps_of(x, bits, zero_point, p.group, p.length, grad.scalar_type());
    };
    const Tensor scaled = p.a_scale ? (grad * *p.a_scale).to(grad.scalar_type()) : grad;
    add_reduced(b, "b_scale",
                p.group > 0 ? by_group(scaled, steps(p.a, p.a_bits, p.a_zero_point),
                                       steps(p.b, 4, p.b_zero_point), p.group)
                            : without(&QuantizedProduct::b_scale).t());
  }
  if (b.wants("bias")) add_reduced(b, "bias", grad.t());
}

void product_forward(Forward& f) {
  const Call unbiased = f.with("bias", {});
  for (const char* name : {"a_scale", "b_scale"}) {
    if (f.tangent(name).defined()) f.add(unbiased.with(name, f.tangent(name)).run_one());
  }
  if (f.tangent("bias").defined()) f.add(f.tangent("bias").t());
}

// The layer has the derivatives of a float one with the same weight: they pass straight through the
// rounding of x.
struct FloatWeight {
  c10::SymInt group;
  c10::SymInt length;
  Tensor steps;  // [N, K]

  FloatWeight(const Call& layer, c10::SymInt features, at::ScalarType type)
      : group(layer["group"].toInt()),
        length(std::move(features)),
        steps(steps_of(layer.tensor("weight"), layer["bits"].toInt(), {}, group, length,
                       accumulation_type(type))) {}

  // x times the weight with these scales, or its transpose. The factors may have 16 bits, but not
  // the sums.
  Tensor times(const Tensor& x, const Tensor& scale, bool transposed) const {
    const auto product = [&](const Tensor& scales) {
      const Tensor weight = (steps * spread_groups(scales, group, length)).to(x.scalar_type());
      return call::wide_mm(x, transposed ? weight.t() : weight);
    };
    if (x.scalar_type() != at::kHalf || scale.sym_numel() == 0) return product(scale);
    // Small weights would underflow in float16.
    const Tensor largest = to_float32(scale.detach())
                               .nan_to_num(0, 0, 0)
                               .abs()
                               .max()
                               .clamp_min(std::numeric_limits<float>::min());
    return product(scale / largest) * largest;
  }
};

bool layer_saves(const Call& call, std::string_view name) {
  return name == "weight" || name == "scale" ||
         (name == "x" && call.tensor("scale").requires_grad());
}

void layer_backward(Backward& b) {
  const Tensor& grad = b.grads[0];
  if (b.wants("bias")) add_reduced(b, "bias", to_float32(grad));
  if (!b.wants("x") && !b.wants("scale")) return;
  const FloatWeight weight(b, b.shape("x").sizes[1], grad.scalar_type());
  if (b.wants("x")) b.add("x", weight.times(grad, b.tensor("scale"), false));
  if (b.wants("scale"))
    add_reduced(b, "scale",
                by_group(to_float32(grad), to_float32(b.tensor("x")), weight.steps, weight.group));
}

void layer_forward(Forward& f) {
  const Tensor x = f.tensor("x");
  const FloatWeight weight(f, x.sym_size(1), x.scalar_type());
  if (f.tangent("x").defined()) f.add(weight.times(f.tangent("x"), f.tensor("scale"), true));
  if (f.tangent("scale").defined()) f.add(weight.times(x, f.tangent("scale"), true));
  if (f.tangent("bias").defined()) f.add(f.tangent("bias"));
}

void wide_mm_backward(Backward& b) {
  if (b.wants("a")) b.add("a", b.grads[0].mm(to_float32(b.tensor("b")).t()));
  if (b.wants("b")) b.add("b", to_float32(b.tensor("a")).t().mm(b.grads[0]));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  impl_autograd(library, "_inner_products", {nullptr, product_backward, product_forward});
  impl_autograd(library, "_quantized_linear", {layer_saves, layer_backward, layer_forward});
  impl_autograd(library, "_wide_mm", {nullptr, wide_mm_backward, linear_forward});
  for (const char* name : {"hamming_topk", "pack_int4", "_round_values"})
    impl_autograd(library, name, {});
}

}  // namespace torch_ops::quantized
