// Quantizing and its inverse: the conversions with a scale.
#include <ATen/TensorOperators.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "common/checks.h"
#include "common/registration.h"
#include "quantized/ops.h"
#include "segments/ops.h"

namespace torch_ops::quantized {
namespace {

// A scale or zero point for each element of x, up to broadcasting.
Tensor by_element(Arg given, const Tensor& x, std::optional<int64_t> group_size) {
  const Tensor& value = given.tensor;
  if (!is_number(value)) check_device(given, {"the values", x});
  if (value.dim() == 0) return value;
  const c10::SymIntArrayRef rows = x.sym_sizes().slice(0, std::max<int64_t>(x.dim() - 1, 0));
  if (value.sym_sizes() == rows) return value.unsqueeze(-1);
  if (x.dim() > 0 && value.dim() == 1 && value.sym_size(0) == 1) return value;
  TORCH_CHECK(value.dim() == x.dim() && value.sym_sizes().slice(0, rows.size()) == rows, given.name,
              " must be one number, or have shape ", rows,
              " with or without an axis of groups, got invalid shape ", value.sym_sizes());
  return spread_groups(value,
                       check_groups(given.name, value.sym_size(-1), x.sym_size(-1), group_size),
                       x.sym_size(-1));
}

Matrices matrices_of(const Tensor& rows, const Tensor& to, int64_t length, int64_t group) {
  return {dtype_of(rows),
          dtype_of(to),
          rows.const_data_ptr(),
          rows.stride(0),
          to.data_ptr(),
          rows.size(0),
          length,
          group > 0 ? std::min(group, length) : length};
}

c10::SymInt count_groups(const c10::SymInt& group, const c10::SymInt& length) {
  const c10::SymInt size = fitted_group(group, length);
  return group > 0 ? (length + size - 1) / size : 1;
}

// A scale and a zero point as per_row makes them, for the kernels.
class Factors {
 public:
  GroupValues scales, zero_points;

  static void check(const Tensor& scale, const OptionalTensor& zero_point,
                    const c10::SymInt& groups, Arg like) {
    check_per_row("scale", scale, kFloatTypes, like.tensor.sym_size(0), groups, like);
    check_per_row("zero_point", zero_point, kIntegerTypes, like.tensor.sym_size(0), groups, like);
  }

  Factors(const Tensor& scale, const OptionalTensor& zero_point, at::ScalarType type) {
    const auto view = [&](const OptionalTensor& given) -> GroupValues {
      if (!given || is_number(*given)) return {{}, given ? given->item<double>() : 0};
      return {per_row_view(owned_.emplace_back(given->to(accumulation_type(type)))), 0};
    };
    scales = view(scale), zero_points = view(zero_point);
  }

 private:
  Tensors owned_;
};

// See Rounding. x is [rows, length], the scale and the zero point are as per_row makes them, and
// `group` is 0 if neither has groups.
Tensor round_values_op(const Tensor& x, const Tensor& scale, const OptionalTensor& zero_point,
                       at::ScalarType dtype, int64_t bits, c10::SymInt group, bool check) {
  check_dtype({"x", x}, kFloatTypes);
  check_shape({"x", x}, {"rows", "K"});
  check_type("dtype", dtype, kByteTypes);
  TORCH_CHECK(bits == 8 || bits == 4, "bits must be 8 or 4, got ", bits);
  const c10::SymInt groups = count_groups(group, x.sym_size(1));
  Factors::check(scale, zero_point, groups, {"x", x});
  Tensor values = new_output(x.sym_sizes(), x.options().dtype(dtype));
  if (values.is_meta() || values.numel() == 0) return values;

  const Tensor source = is_wide(scale) ? x.to(at::kDouble) : x;
  const Factors factors(scale, zero_point, source.scalar_type());
  const auto check_scale = [&](double value) {
    const double rounded = source.scalar_type() == at::kDouble ? value : static_cast<float>(value);
    TORCH_CHECK(rounded != 0 && std::isfinite(rounded),
                "scale must be finite and not 0 in the type of x, got ", value);
  };
  if (check && is_number(scale)) check_scale(factors.scales.number);
  const Tensor fault = check && !is_number(scale) ? new_faults(1, x.device()) : Tensor();
  const Range range(dtype == at::kChar, bits);
  run_conversion(source, values, x.size(1), group.expect_int(),
                 Rounding{factors.scales, factors.zero_points, static_cast<int>(range.low),
                          static_cast<int>(range.high),
                          fault.defined() ? fault.data_ptr<int64_t>() : nullptr});
  const int64_t first =
      fault.defined() && Launcher(x.device()).can_wait() ? fault.item<int64_t>() : kNoFault;
  if (first != kNoFault)
    check_scale(scale.expand({x.size(0), groups.expect_int()}).flatten()[first].item<double>());
  return values;
}

// See ScaleDerivation. x is [rows, length], and `group` is 0 for whole rows.
std::tuple<Tensor, Tensor> derive_scales_op(const Tensor& x, at::ScalarType dtype, int64_t bits,
                                            c10::SymInt group) {
  check_dtype({"x", x}, kFloatTypes);
  check_shape({"x", x}, {"rows", "K"});
  check_type("dtype", dtype, kByteTypes);
  TORCH_CHECK(bits == 8 || bits == 4, "bits must be 8 or 4, got ", bits);
  const Tensor zero_points = at::empty_symint({x.sym_size(0), count_groups(group, x.sym_size(1))},
                                              x.options().dtype(dtype));
  const Tensor scales = at::empty_symint(zero_points.sym_sizes(),
                                         x.options().dtype(accumulation_type(x.scalar_type())));
  if (x.is_meta() || scales.numel() == 0) return {scales, zero_points};

  Tensor rows = x.size(1) == 0 ? x.new_zeros({x.size(0), 1}) : with_contiguous_rows(x);
  // A group has one warp or one thread, so torch's reduction takes a few long rows.
  if (scales.size(1) == 1 && x.size(1) > 1 << 15 && x.size(0) < (x.is_cpu() ? 2 : 2048)) {
    const auto [low, high] = x.size(0) == 1 ? at::aminmax(rows) : at::aminmax(rows, 1);
    rows = at::stack({low, high}, -1).view({-1, 2});
  }
  const ScaleDerivation params{matrices_of(rows, zero_points, rows.size(1), group.expect_int()),
                               static_cast<int>(Range(dtype == at::kChar, bits).high),
                               scales.data_ptr()};
  Launcher(x.device())([&](const auto& context) { derive_scales(context, params); });
  return {scales, zero_points};
}

// x of any shape, with a scale and a zero point as quantize takes them, as the operators do.
struct InRows {
  Tensor matrix, scale;
  OptionalTensor zero_point;
  c10::SymInt group = 0;

  InRows(const Tensor& x, const Tensor& given_scale, const OptionalTensor& given_zero_point,
         std::optional<int64_t> group_size)
      : matrix(as_matrix(x.dim() == 0 ? x.unsqueeze(0) : x)) {
    const c10::SymIntArrayRef rows = x.sym_sizes().slice(0, std::max<int64_t>(x.dim() - 1, 0));
    const auto by_row = [&](const char* name, const OptionalTensor& given) {
      OptionalTensor own = per_row(name, given, rows, true);
      if (own && own->dim() == 2 && own->sym_size(1) != 1)
        group = check_groups(name, own->sym_size(1), matrix.sym_size(1), group_size);
      return own;
    };
    zero_point = by_row("zero_point", given_zero_point);
    scale = by_row("scale", given_scale).value_or(Tensor());
  }
};

Tensor rounded(const Tensor& x, const Tensor& scale, const OptionalTensor& zero_point,
               at::ScalarType dtype, int64_t bits, std::optional<int64_t> group_size, bool check) {
  static const auto op = find_op<decltype(round_values_op)>("torch_ops::_round_values");
  // A float64 scale with no axes counts as a number does, also on the GPU.
  const bool is_cast = scale.dim() == 0 && !is_number(scale);
  const InRows in(x, is_cast ? scale.to(accumulation_type(x.scalar_type())) : scale, zero_point,
                  group_size);
  return op.call(in.matrix, in.scale, in.zero_point, dtype, bits, in.group, check)
      .view_symint(x.sym_sizes());
}

std::tuple<Tensor, Tensor, Tensor> quantize(const Tensor& x, const OptionalTensor& given_scale,
                                            const OptionalTensor& given_zero_point,
                                            at::ScalarType dtype, int64_t bits,
                                            std::string_view per,
                                            std::optional<int64_t> group_size) {
  check_dtype({"x", x}, kFloatTypes);
  check_type("dtype", dtype, kByteTypes);
  TORCH_CHECK(bits == 8 || bits == 4, "bits must be 8 or 4, got ", bits);
  TORCH_CHECK(given_scale || !given_zero_point,
              "zero_point must come with a scale, got only zero_point");
  TORCH_CHECK(group_size.value_or(1) > 0, "group_size must be positive, got ",
              group_size.value_or(1));
  const bool by_row = check_choice("per", per, {"tensor", "row"}) == 1 || group_size;
  TORCH_CHECK(
      given_scale || !group_size || per == "row",
      "per must be \"row\" beside a group_size, which gives each row its own scales, got \"", per,
      '"');

  Tensor scale;
  Tensor zero_point;
  if (given_scale) {
    check_dtype({"scale", *given_scale}, kFloatTypes);
    if (given_zero_point) check_dtype({"zero_point", *given_zero_point}, kIntegerTypes);
    scale = given_scale->clone();
    zero_point = given_zero_point ? given_zero_point->clone()
                                  : at::zeros_like(scale, scale.options().dtype(dtype));
  } else {
    if (by_row) check_has_axis({"x", x});
    static const auto derive = find_op<decltype(derive_scales_op)>("torch_ops::_derive_scales");
    std::tie(scale, zero_point) =
        derive.call(as_matrix(by_row ? x : x.flatten()), dtype, bits, group_size.value_or(0));
    c10::SymDimVector shape(x.sym_sizes().slice(0, by_row ? x.dim() - 1 : 0));
    if (group_size) shape.push_back(scale.sym_size(1));
    scale = scale.view_symint(shape), zero_point = zero_point.view_symint(shape);
  }
  const bool has_zero_point = given_zero_point || (!given_scale && dtype == at::kByte);
  return {rounded(x, scale, has_zero_point ? OptionalTensor(zero_point) : std::nullopt, dtype, bits,
                  group_size, given_scale.has_value()),
          scale, zero_point};
}

Tensor dequantize(const Tensor& values, const Tensor& scale, const OptionalTensor& zero_point,
                  std::optional<int64_t> group_size, std::optional<at::ScalarType> dtype) {
  check_dtype({"values", values}, kIntegerTypes);
  check_dtype({"scale", scale}, kFloatTypes);
  const at::ScalarType type = dtype.value_or(is_number(scale) ? at::kFloat : scale.scalar_type());
  check_type("dtype", type, kFloatTypes);
  const at::ScalarType real = accumulation_type(type);
  if (zero_point) check_dtype({"zero_point", *zero_point}, kIntegerTypes);
  if (values.element_size() == 1 && (real == at::kDouble || !is_wide(scale))) {
    const InRows in(values, scale, zero_point, group_size);
    return call::dequantize(in.matrix, in.scale, in.zero_point, 8, in.matrix.sym_size(1), in.group,
                            type)
        .view_symint(values.sym_sizes());
  }
  Tensor steps = values;
  if (zero_point) {
    // Wide integers would lose their difference in floats.
    const at::ScalarType exact = values.element_size() > 2 ? at::kLong : real;
    steps =
        values.to(exact) - by_element({"zero_point", zero_point->to(exact)}, values, group_size);
  }
  return (steps.to(real) * by_element({"scale", scale}, values, group_size)).to(type);
}

}  // namespace

void run_conversion(const Tensor& from, const Tensor& to, int64_t length, int64_t group,
                    const Conversion& conversion) {
  if (to.numel() == 0) return;
  const Tensor rows = with_contiguous_rows(as_matrix(from));
  Launcher(to.device())([&](const auto& context) {
    convert(context, matrices_of(rows, to, length, group), conversion);
  });
}

Tensor dequantize_op(const Tensor& values, const Tensor& scale, const OptionalTensor& zero_point,
                     int64_t bits, c10::SymInt length, c10::SymInt group, at::ScalarType dtype) {
  const Arg like{"values", values};
  TORCH_CHECK(bits == 8 || (bits == 4 && group % 2 == 0),
              "bits must be 8, or 4 with even groups, got ", bits);
  TORCH_CHECK(length >= 0, "length must be at least 0, got ", length);
  check_packed(like, bits, length, like);
  check_type("dtype", dtype, kFloatTypes);
  Factors::check(scale, zero_point, count_groups(group, length), like);
  Tensor out = new_output({values.sym_size(0), length}, values.options().dtype(dtype));
  if (out.is_meta()) return out;
  const Factors factors(scale, zero_point, dtype);
  run_conversion(values, out, length.expect_int(), group.expect_int(),
                 Dequantizing{factors.scales, factors.zero_points, static_cast<int>(bits)});
  return out;
}

Tensor call::dequantize(const Tensor& values, const Tensor& scale, const OptionalTensor& zero_point,
                        int64_t bits, c10::SymInt length, c10::SymInt group, at::ScalarType dtype) {
  static const auto op = find_op<decltype(dequantize_op)>("torch_ops::_dequantize");
  return op.call(values, scale, zero_point, bits, std::move(length), std::move(group), dtype);
}

c10::SymInt fitted_group(const c10::SymInt& group, const c10::SymInt& length) {
  const auto size = group.maybe_as_int(), most = length.maybe_as_int();
  return size && most ? std::min(*size, std::max<int64_t>(*most, 1)) : group;
}

Tensor split_groups(const Tensor& x, const c10::SymInt& group) {
  const c10::SymInt groups = (x.sym_size(-1) + group - 1) / group;
  std::vector<c10::SymInt> shape = x.sym_sizes().vec();
  shape.back() = groups;
  shape.push_back(group);
  return at::constant_pad_nd_symint(x, {0, groups * group - x.sym_size(-1)}).reshape_symint(shape);
}

Tensor spread_groups(const Tensor& by_group, const c10::SymInt& group, const c10::SymInt& length) {
  if (by_group.sym_size(-1) == 1) return by_group;
  if (length % group != 0) {
    // torch.compile's CPU code leaves a short last group unwritten wherever it sees a position
    // divided by an integer.
    const Tensor positions = at::arange(length, by_group.options().dtype(at::kDouble));
    const Tensor index = positions.add(0.5).div(group).to(at::kLong);
    const bool is_narrow = !by_group.is_floating_point() && by_group.scalar_type() != at::kLong;
    return segments::edges_of(index, {})
        .of_columns((is_narrow ? by_group.to(at::kLong) : by_group).movedim(-1, 0))
        .movedim(0, -1);
  }
  std::vector<c10::SymInt> shape = by_group.sym_sizes().vec();
  shape.push_back(group);
  return by_group.unsqueeze(-1).expand_symint(shape).flatten(-2);
}

c10::SymInt check_groups(const char* name, const c10::SymInt& groups, const c10::SymInt& length,
                         std::optional<int64_t> group_size) {
  const c10::SymInt size = group_size                   ? fitted_group(*group_size, length)
                           : groups == 0 || length == 0 ? 1
                                                        : length / groups;
  TORCH_CHECK(groups == 1 || (size > 0 && (group_size ? (length + size - 1) / size == groups
                                                      : size * groups == length)),
              name, " must have one value for each group of the ", length, " elements, got ",
              groups,
              group_size ? c10::str(" with group_size=", *group_size)
                         : ". Pass group_size if the last group is shorter");
  return size;
}

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_composite(
      library,
      "quantize(Tensor x, Tensor? scale, Tensor? zero_point, ScalarType dtype, int bits, str per, "
      "int? group_size) -> (Tensor values, Tensor scale, Tensor zero_point)",
      &quantize);
  define_composite(library,
                   "dequantize(Tensor values, Tensor scale, Tensor? zero_point=None, int? "
                   "group_size=None, ScalarType? dtype=None) -> Tensor",
                   &dequantize);
  define(library,
         "_round_values(Tensor x, Tensor scale, Tensor? zero_point, ScalarType dtype, int bits, "
         "SymInt group, bool check) -> Tensor",
         &round_values_op);
  define(library,
         "_derive_scales(Tensor x, ScalarType dtype, int bits, SymInt group) -> (Tensor scale, "
         "Tensor zero_point)",
         &derive_scales_op);
  define(library,
         "_dequantize(Tensor values, Tensor scale, Tensor? zero_point, int bits, SymInt length, "
         "SymInt group, ScalarType dtype) -> Tensor",
         &dequantize_op);
}

}  // namespace torch_ops::quantized
