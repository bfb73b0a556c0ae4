// Casts and quantization. All but the rounding are made of torch's own operators, which give
// derived scales their gradients.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros_like.h>

#include "common/checks.h"
#include "common/registration.h"
#include "quantized/ops.h"
#include "segments/ops.h"

namespace torch_ops::quantized {
namespace {

Tensor saturate_cast(const Tensor& x, at::ScalarType dtype) {
  check_type("dtype", dtype, {at::kChar, at::kByte, at::kShort, at::kUInt16, at::kInt, at::kLong});
  const Range to(dtype);
  if (!x.is_floating_point()) {
    if (x.scalar_type() == at::kBool) return x.to(dtype);
    check_dtype({"x", x}, kIntegerTypes);
    const Tensor source = c10::isBarebonesUnsignedType(x.scalar_type()) ? saturated_long(x) : x;
    const Range from(source.scalar_type());
    return source.clamp(std::max(from.low, to.low), std::min(from.high, to.high)).to(dtype);
  }
  // The low end is a float, and so is the one past the high end.
  const Tensor real = to_float32(x.detach()).nan_to_num(0);
  if (dtype != at::kInt && dtype != at::kLong) return real.clamp(to.low, to.high).to(dtype);
  const Tensor above = real.ge(-static_cast<double>(to.low));
  return real.clamp_min(static_cast<double>(to.low))
      .masked_fill(above, 0)
      .to(dtype)
      .masked_fill(above, to.high);
}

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

// See Rounding. x is [rows, length], the scale and the zero point are as per_row makes them, and
// `group` is 0 if neither has groups.
Tensor round_values_op(const Tensor& x, const Tensor& scale, const OptionalTensor& zero_point,
                       at::ScalarType dtype, int64_t bits, c10::SymInt group, bool check) {
  check_dtype({"x", x}, kFloatTypes);
  check_shape({"x", x}, {"rows", "K"});
  check_type("dtype", dtype, kByteTypes);
  TORCH_CHECK(bits == 8 || bits == 4, "bits must be 8 or 4, got ", bits);
  const c10::SymInt size = fitted_group(group, x.sym_size(1));
  const c10::SymInt groups = group > 0 ? (x.sym_size(1) + size - 1) / size : 1;
  check_per_row("scale", scale, kFloatTypes, x.sym_size(0), groups, {"x", x});
  check_per_row("zero_point", zero_point, kIntegerTypes, x.sym_size(0), groups, {"x", x});
  Tensor values = new_output(x.sym_sizes(), x.options().dtype(dtype));
  if (values.is_meta() || values.numel() == 0) return values;

  Launcher launcher(x.device());
  const Tensor source = (is_wide(scale) ? x.to(at::kDouble) : x).contiguous();
  std::vector<Tensor> owned;
  const auto view = [&](const OptionalTensor& given) {
    return !given || is_number(*given) ? PerRow{}
                                       : per_row_view(owned.emplace_back(
                                             given->to(accumulation_type(source.scalar_type()))));
  };
  const auto number = [](const OptionalTensor& given) {
    return given && is_number(*given) ? given->item<double>() : 0;
  };
  const auto check_scale = [&](double value) {
    const double rounded = source.scalar_type() == at::kDouble ? value : static_cast<float>(value);
    TORCH_CHECK(rounded != 0 && std::isfinite(rounded),
                "scale must be finite and not 0 in the type of x, got ", value);
  };
  if (check && is_number(scale)) check_scale(number(scale));
  const Tensor fault = check && !is_number(scale) ? new_faults(1, x.device()) : Tensor();
  const Range range(dtype == at::kChar, bits);
  const Rounding params{dtype_of(source),
                        source.const_data_ptr(),
                        x.size(0),
                        x.size(1),
                        group > 0 ? size.expect_int() : x.size(1),
                        view(scale),
                        view(zero_point),
                        number(scale),
                        number(zero_point),
                        static_cast<int>(range.low),
                        static_cast<int>(range.high),
                        dtype == at::kChar,
                        static_cast<uint8_t*>(values.data_ptr()),
                        fault.defined() ? fault.data_ptr<int64_t>() : nullptr};
  launcher([&](const auto& context) { round_values(context, params); });
  const int64_t first = fault.defined() && launcher.can_wait() ? fault.item<int64_t>() : kNoFault;
  if (first != kNoFault)
    check_scale(scale.expand({x.size(0), groups.expect_int()}).flatten()[first].item<double>());
  return values;
}

// For x of any shape, with a scale and a zero point as quantize takes them.
Tensor rounded(const Tensor& x, const Tensor& scale, const OptionalTensor& zero_point,
               at::ScalarType dtype, int64_t bits, std::optional<int64_t> group_size, bool check) {
  static const auto op = find_op<decltype(round_values_op)>("torch_ops::_round_values");
  const Tensor matrix = (x.dim() == 0 ? x.unsqueeze(0) : x).unsqueeze(0).flatten(0, -2);
  const c10::SymIntArrayRef rows = x.sym_sizes().slice(0, std::max<int64_t>(x.dim() - 1, 0));
  c10::SymInt group = 0;
  const auto as_matrix = [&](const char* name, const OptionalTensor& given) {
    OptionalTensor own = per_row(name, given, rows, true);
    if (own && own->dim() == 2 && own->sym_size(1) != 1)
      group = check_groups(name, own->sym_size(1), matrix.sym_size(1), group_size);
    return own;
  };
  // A float64 scale with no axes counts as a number does, also on the GPU.
  const Tensor own_scale =
      scale.dim() == 0 && !is_number(scale) ? scale.to(accumulation_type(x.scalar_type())) : scale;
  const OptionalTensor zero_points = as_matrix("zero_point", zero_point);
  const Tensor scales = as_matrix("scale", own_scale.detach()).value_or(Tensor());
  return op.call(matrix.detach(), scales, zero_points, dtype, bits, group, check)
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
  const Range range(dtype == at::kChar, bits);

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
    const Tensor real = to_float32(x);
    // A 0 is added to each set, so that 0 is in its range and an empty one has a range.
    const Tensor sets = at::constant_pad_nd(
        group_size ? split_groups(real, fitted_group(*group_size, real.sym_size(-1)))
        : by_row   ? real
                   : real.flatten(),
        {0, 1});
    const double least = real.scalar_type() == at::kDouble ? std::numeric_limits<double>::min()
                                                           : std::numeric_limits<float>::min();
    // By a tensor, since the GPU would multiply by a number's reciprocal, and in float64, since a
    // compiler may do so anyway.
    const Tensor high = at::full({}, range.high, real.options().dtype(at::kDouble));
    const auto step = [&](const Tensor& span) { return span.to(at::kDouble) / high; };
    if (dtype == at::kChar) {
      scale = step(sets.abs().amax(-1)).to(real.scalar_type()).clamp_min(least);
      zero_point = at::zeros_like(scale, scale.options().dtype(dtype));
    } else {
      const Tensor low = sets.amin(-1);
      scale = (step(sets.amax(-1)) - step(low)).to(real.scalar_type()).clamp_min(least);
      zero_point = rounded(-low.unsqueeze(-1), scale, std::nullopt, dtype, 8, std::nullopt, false)
                       .squeeze(-1);
    }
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
  Tensor steps = values;
  if (zero_point) {
    check_dtype({"zero_point", *zero_point}, kIntegerTypes);
    // Wide integers would lose their difference in floats.
    const at::ScalarType exact = values.element_size() > 2 ? at::kLong : real;
    steps =
        values.to(exact) - by_element({"zero_point", zero_point->to(exact)}, values, group_size);
  }
  return (steps.to(real) * by_element({"scale", scale}, values, group_size)).to(type);
}

}  // namespace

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
  define_composite(library, "saturate_cast(Tensor x, ScalarType dtype) -> Tensor", &saturate_cast);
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
}

}  // namespace torch_ops::quantized
