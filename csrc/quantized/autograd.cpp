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
  Tensor values = (bits == 4 ? call::unpack_int4(packed, length) : packed).to(type);
  if (!zero_point) return values;
  const Tensor zero = zero_point->to(type);
  return values - (zero.dim() == 0 ? zero : spread_groups(zero, group, length));
}

// [N, K] to [N, groups, group].
Tensor in_groups(const Tensor& x, const c10::SymInt& group) {
  return group > 0 ? split_groups(x, fitted_group(group, x.sym_size(-1))) : x.unsqueeze(1);
}

// For a scale [N, groups], from the gradient [M, N] and the real values of a, [M, K].
Tensor by_group(const Tensor& grad, const Tensor& a, const Tensor& b_steps,
                const c10::SymInt& group) {
  return in_groups(grad.t().mm(a) * b_steps, group).sum(-1);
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

void dequantize_backward(Backward& b) {
  const Tensor grad = to_float32(b.grads[0]);
  const c10::SymInt group = b["group"].toSymInt();
  const Tensor steps =
      steps_of(b.tensor("values"), b["bits"].toInt(), b["zero_point"].toOptional<Tensor>(), group,
               grad.sym_size(1), grad.scalar_type());
  add_reduced(b, "scale", in_groups(grad * steps, group).sum(-1));
}

// The derivatives of the derived scales by x, [N, groups, group]. Equal extremes share one.
Tensor scale_slopes(const Call& call, const Tensor& scale) {
  Tensor x = in_groups(to_float32(call.tensor("x").detach()), call["group"].toSymInt());
  if (x.sym_size(-1) == 0) return x;
  const auto shares = [&](const Tensor& y) {
    const Tensor is_extreme = y.eq(y.amax(-1, true)).logical_and(y.gt(0)).to(x.scalar_type());
    return is_extreme / is_extreme.sum(-1, true).clamp_min(1);
  };
  const bool is_symmetric = call["dtype"].toScalarType() == at::kChar;
  const double least = x.scalar_type() == at::kDouble ? std::numeric_limits<double>::min()
                                                      : std::numeric_limits<float>::min();
  return (is_symmetric ? shares(x.abs()) * x.sign() : shares(x) - shares(-x)) *
         scale.gt(least).unsqueeze(-1) / Range(is_symmetric, call["bits"].toInt()).high;
}

void scales_backward(Backward& b) {
  const Tensor padded = scale_slopes(b, b.results[0]) * b.grads[0].unsqueeze(-1);
  b.add("x", padded.flatten(1).narrow_symint(1, 0, b.shape("x").sizes[1]));
}

void scales_forward(Forward& f) {
  f.add((scale_slopes(f, f.results[0]) * in_groups(f.tangent("x"), f["group"].toSymInt())).sum(-1));
}

// The layer has the derivatives of a float one with the same weight. Where it rounds x, they pass
// straight through that.
struct FloatWeight {
  const Call& layer;
  c10::SymInt length;

  Tensor with(const Tensor& scale, at::ScalarType type) const {
    return call::dequantize(layer.tensor("weight"), scale, layer["zero_point"].toOptional<Tensor>(),
                            layer["bits"].toInt(), length, layer["group"].toInt(), type);
  }

  // x times the weight with these scales, or its transpose. The factors may have 16 bits, but not
  // the sums.
  Tensor times(const Tensor& x, const Tensor& scale, bool transposed) const {
    const auto product = [&](const Tensor& scales) {
      const Tensor weight = with(scales, x.scalar_type());
      return call::wide_mm(as_matrix(x), transposed ? weight.t() : weight);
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
  return name == "weight" || name == "scale" || name == "zero_point" ||
         (name == "x" && call.tensor("scale").requires_grad());
}

void layer_backward(Backward& b) {
  const Tensor grad = as_matrix(b.grads[0]).contiguous(), scale = b.tensor("scale");
  const c10::SymIntArrayRef shape = b.shape("x").sizes;
  const FloatWeight weight{b, shape.back()};
  const at::ScalarType real = accumulation_type(grad.scalar_type());
  if (b.wants("bias")) b.add("bias", grad.sum(0, false, real));
  if (b.wants("x")) b.add("x", weight.times(grad, scale, false).reshape_symint(shape));
  if (b.wants("scale"))
    add_reduced(b, "scale",
                by_group(grad.to(real), as_matrix(b.tensor("x")).to(real),
                         weight.with(scale.new_ones({1, 1}), real), b["group"].toInt()));
}

void layer_forward(Forward& f) {
  const Tensor x = f.tensor("x");
  const auto add = [&](const Tensor& rows, const Tensor& scale) {
    f.add(FloatWeight{f, x.sym_size(-1)}
              .times(rows, scale, true)
              .reshape_symint(f.results[0].sym_sizes()));
  };
  if (f.tangent("x").defined()) add(f.tangent("x"), f.tensor("scale"));
  if (f.tangent("scale").defined()) add(x, f.tangent("scale"));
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
  impl_autograd(
      library, "_dequantize",
      {[](const Call&, std::string_view name) { return name == "values" || name == "zero_point"; },
       dequantize_backward, linear_forward});
  impl_autograd(library, "_derive_scales",
                {[](const Call&, std::string_view name) { return name != "zero_point"; },
                 scales_backward, scales_forward});
  for (const char* name : {"hamming_topk", "pack_bits", "unpack_bits", "pack_int4", "unpack_int4",
                           "saturate_cast", "_round_values"})
    impl_autograd(library, name, {});
}

}  // namespace torch_ops::quantized
