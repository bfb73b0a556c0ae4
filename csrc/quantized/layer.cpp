// The linear layer: x [..., K] times a packed weight [N, bytes], whose scales and zero points are
// [N, groups].
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include <bit>

#include "common/registration.h"
#include "quantized/ops.h"

namespace torch_ops::quantized {
namespace {

struct Layer {
  const Tensor& weight;
  const Tensor& scale;
  const OptionalTensor& zero_point;
  const OptionalTensor& bias;
  int64_t bits;
  int64_t group;  // 0 for none
};

// Each row of x is rounded to int8 first.
Tensor integer_product(const Tensor& x, const Layer& l) {
  const Tensor values = at::empty_symint(x.sym_sizes(), x.options().dtype(at::kChar));
  const Tensor scales =
      at::empty_symint({x.sym_size(0), 1}, x.options().dtype(accumulation_type(x.scalar_type())));
  if (!x.is_meta()) {
    const Tensor rows = x.contiguous();
    const RowQuantization params{dtype_of(x), rows.const_data_ptr(),     x.size(0),
                                 x.size(1),   values.data_ptr<int8_t>(), scales.data_ptr()};
    Launcher(x.device())([&](const auto& context) { quantize_rows(context, params); });
  }
  return inner_products_op({values,
                            l.weight,
                            {},
                            scales,
                            l.scale,
                            l.bias ? OptionalTensor(l.bias->unsqueeze(-1)) : l.bias,
                            {},
                            l.zero_point,
                            8,
                            l.bits,
                            x.sym_size(1),
                            l.group,
                            false,
                            x.scalar_type()})[0];
}

void check_layer(const Tensor& x, const Layer& l) {
  const Arg like{"x", x};
  TORCH_CHECK(l.bits == 8 || l.bits == 4, "bits must be 8 or 4, got ", l.bits);
  TORCH_CHECK(l.group >= 0 && l.group % 2 == 0, "group must be even and not negative, got ",
              l.group);
  check_dtype({"weight", l.weight}, at::kChar);
  check_packed({"weight", l.weight}, l.bits, x.sym_size(-1), like);
  const c10::SymInt outputs = l.weight.sym_size(0);
  const c10::SymInt groups = l.group > 0 ? (x.sym_size(-1) + l.group - 1) / l.group : 1;
  const auto check = [&](Arg arg, c10::ArrayRef<at::ScalarType> types,
                         std::initializer_list<Axis> shape) {
    check_dtype(arg, types);
    check_device(arg, like);
    check_shape(arg, shape);
  };
  check({"scale", l.scale}, kFloatTypes, {outputs, groups});
  if (l.zero_point) check({"zero_point", *l.zero_point}, at::kChar, {outputs, groups});
  if (l.bias) check({"bias", *l.bias}, kFloatTypes, {outputs});
}

// Widens some rows of the weight at a time for torch's own product.
void library_product(const Tensor& x, const Layer& l, const LayerPlan& plan, const Tensor& out) {
  const NoAutocast no_autocast;
  const at::ScalarType type =
      plan.is_in_16_bits ? x.scalar_type() : accumulation_type(x.scalar_type());
  const Tensor rows = as_matrix(x).to(type), results = as_matrix(out);
  for (int64_t first = 0; first < l.weight.size(0); first += plan.slice) {
    const auto part = [&](const Tensor& all, int axis = 0) {
      return plan.slice >= l.weight.size(0) ? all : all.slice(axis, first, first + plan.slice);
    };
    const OptionalTensor zero_point =
        l.zero_point ? OptionalTensor(part(*l.zero_point)) : l.zero_point;
    const Tensor weight =
        dequantize_op(part(l.weight), part(l.scale), zero_point, l.bits, x.size(-1), l.group, type)
            .t();
    // The CPU's bfloat16 product is slow into some of a matrix's columns.
    const bool is_direct = type == x.scalar_type() &&
                           (x.is_cuda() || type != at::kBFloat16 || plan.slice >= l.weight.size(0));
    Tensor to = is_direct ? part(results, 1) : at::empty({0}, rows.options());
    l.bias ? at::addmm_out(to, part(*l.bias).to(type), rows, weight) : at::mm_out(to, rows, weight);
    if (!is_direct) part(results, 1).copy_(to);
  }
}

// Each call of the dispatcher would be a tenth of a small layer's time, so these look first.
Tensor in_vectors(const Tensor& x) {
  const bool fits = x.is_contiguous() && is_aligned<Pack<char, 16>>(x.const_data_ptr());
  return fits ? x : x.clone(at::MemoryFormat::Contiguous);
}

Tensor in_floats(const Tensor& x, bool may_be_narrower) {
  const bool fits = x.scalar_type() == at::kFloat || (may_be_narrower && x.element_size() == 2);
  return (fits ? x : x.to(at::kFloat)).contiguous();
}

void float_product(const Tensor& x, const Layer& l, const Tensor& out) {
  const int64_t outputs = l.weight.size(0), rows = out.numel() / outputs, length = x.size(-1);
  const int64_t group = l.group < length ? l.group : 0;
  Launcher launcher(x.device());
  const LayerPlan plan = planned([&](const Overrides& overrides) {
    return plan_layer({dtype_of(x), rows, outputs, length, l.bits, group, allows_tf32()},
                      launcher.chip(), overrides);
  });
  if (plan.choice.kernel == LayerKernel::Library) return library_product(x, l, plan, out);

  const Tensor input = in_vectors(x), weight = in_vectors(l.weight),
               scale = in_floats(l.scale, false);
  const OptionalTensor zero_point = contiguous(l.zero_point);
  const Tensor bias = l.bias ? in_floats(*l.bias, true) : Tensor();
  const WeightProduct p{dtype_of(x),
                        input.const_data_ptr(),
                        rows,
                        length,
                        packed_rows(weight, l.bits),
                        group > 0 ? std::countr_zero<uint64_t>(group) : 31,
                        scale.size(1),
                        scale.const_data_ptr<float>(),
                        static_cast<const int8_t*>(data_or_null(zero_point)),
                        l.bias ? dtype_of(bias) : DType::Float,
                        l.bias ? bias.const_data_ptr() : nullptr,
                        out.data_ptr()};
  launcher([&](const auto& context) { weight_product(context, p, plan); });
}

Tensor quantized_linear_op(const Tensor& x, const Tensor& weight, const Tensor& scale,
                           const OptionalTensor& bias, int64_t bits, int64_t group,
                           const OptionalTensor& zero_point, bool rounds_x) {
  check_dtype({"x", x}, kFloatTypes);
  check_has_axis({"x", x});
  const Layer layer{weight, scale, zero_point, bias, bits, group};
  check_layer(x, layer);
  c10::SymDimVector shape(x.sym_sizes());
  shape.back() = weight.sym_size(0);
  if (rounds_x) return at::_unsafe_view_symint(integer_product(as_matrix(x), layer), shape);
  Tensor out = new_output(shape, x.options());
  if (!out.is_meta() && out.numel() > 0) float_product(x, layer, out);
  return out;
}

Tensor quantized_linear_autocast(const Tensor& x, const Tensor& weight, const Tensor& scale,
                                 const OptionalTensor& bias, int64_t bits, int64_t group,
                                 const OptionalTensor& zero_point, bool rounds_x) {
  static const auto op = find_op<decltype(quantized_linear_op)>("torch_ops::_quantized_linear");
  const NoAutocast no_autocast;
  return op.call(to_autocast_type(x), weight, scale, bias, bits, group, zero_point, rounds_x);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define(library,
         "_quantized_linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias, int bits, int "
         "group, Tensor? zero_point=None, bool rounds_x=True) -> Tensor",
         &quantized_linear_op);
  impl_autocast(library, "_quantized_linear", &quantized_linear_autocast);
}

}  // namespace torch_ops::quantized
