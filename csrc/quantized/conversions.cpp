// Casts, quantization and packing. They are made of torch's own elementwise operators, which
// torch.compile fuses, and which give derived scales their gradients.
#include <ATen/TensorOperators.h>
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

struct Range {
  int64_t low;
  int64_t high;

  Range(bool is_signed, int64_t bits)
      : low(is_signed ? static_cast<int64_t>(~uint64_t{0} << (bits - 1)) : 0),
        high(is_signed ? ~low : (int64_t{1} << bits) - 1) {}
  explicit Range(at::ScalarType type)
      : Range(c10::isSignedType(type), 8 * static_cast<int64_t>(c10::elementSize(type))) {}
};

constexpr std::array kIntegerTypes = {at::kChar,   at::kByte, at::kShort,
                                      at::kUInt16, at::kInt,  at::kLong};

void check_has_axis(Arg x) {
  TORCH_CHECK(x.tensor.dim() > 0, x.name, " must have shape [..., K], got invalid shape []");
}

Tensor saturate_cast(const Tensor& x, at::ScalarType dtype) {
  check_type("dtype", dtype, kIntegerTypes);
  const Range to(dtype);
  if (!x.is_floating_point()) {
    if (x.scalar_type() == at::kBool) return x.to(dtype);
    check_dtype({"x", x}, kIntegerTypes);
    const Range from(x.scalar_type());
    const Tensor source = x.scalar_type() == at::kUInt16 ? x.to(at::kInt) : x;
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
  const Range range(dtype == at::kChar, bits);
  const Tensor real = to_float32(x);

  Tensor scale;
  Tensor zero_point;
  if (given_scale) {
    check_dtype({"scale", *given_scale}, kFloatTypes);
    if (given_zero_point) check_dtype({"zero_point", *given_zero_point}, dtype);
    scale = given_scale->clone();
    zero_point = given_zero_point ? given_zero_point->clone()
                                  : at::zeros_like(scale, scale.options().dtype(dtype));
  } else {
    if (by_row) check_has_axis({"x", x});
    // A 0 is added to each set, so that 0 is in its range and an empty one has a range.
    const Tensor sets = at::constant_pad_nd(
        group_size ? split_groups(real, fitted_group(*group_size, real.sym_size(-1)))
        : by_row   ? real
                   : real.flatten(),
        {0, 1});
    const double least = real.scalar_type() == at::kDouble ? std::numeric_limits<double>::min()
                                                           : std::numeric_limits<float>::min();
    if (dtype == at::kChar) {
      scale = (sets.abs().amax(-1) / range.high).clamp_min(least);
      zero_point = at::zeros_like(scale, scale.options().dtype(dtype));
    } else {
      const Tensor low = sets.amin(-1);
      scale = (sets.amax(-1) / range.high - low / range.high).clamp_min(least);
      zero_point = saturate_cast((-low / scale).detach().round(), dtype);
    }
  }
  Tensor steps =
      (real.detach() / by_element({"scale", scale.detach()}, x, group_size)).round().nan_to_num(0);
  if (given_zero_point || dtype == at::kByte)
    steps = steps + by_element({"zero_point", zero_point}, x, group_size);
  return {steps.clamp(range.low, range.high).to(dtype), scale, zero_point};
}

Tensor dequantize(const Tensor& values, const Tensor& scale, const OptionalTensor& zero_point,
                  std::optional<int64_t> group_size) {
  check_dtype({"values", values}, {at::kChar, at::kByte, at::kShort, at::kInt, at::kLong});
  check_dtype({"scale", scale}, kFloatTypes);
  const at::ScalarType type = is_number(scale) ? at::kFloat : scale.scalar_type();
  Tensor steps = values.to(accumulation_type(type));
  if (zero_point) {
    check_dtype({"zero_point", *zero_point}, values.scalar_type());
    steps = steps - by_element({"zero_point", *zero_point}, values, group_size);
  }
  return (steps * by_element({"scale", scale}, values, group_size)).to(type);
}

// How far each of a byte's bits lies from its low end.
Tensor bit_places(const Tensor& like) {
  return at::arange(7, -1, -1, like.options().dtype(at::kByte));
}

Tensor first_elements(const Tensor& unpacked, int64_t in_a_byte,
                      std::optional<c10::SymInt> length) {
  Tensor flat = unpacked.flatten(-2);
  if (!length) return flat;
  TORCH_CHECK(*length >= 0 && (*length + in_a_byte - 1) / in_a_byte == unpacked.sym_size(-2),
              "length must end in the last of ", unpacked.sym_size(-2), " bytes, got ", *length);
  return flat.narrow_symint(-1, 0, *length).contiguous();
}

Tensor pack_bits(const Tensor& x) {
  check_has_axis({"x", x});
  return split_groups(x.gt(0).to(at::kByte), 8)
      .bitwise_left_shift(bit_places(x))
      .sum(-1, false, at::kByte);
}

Tensor unpack_bits(const Tensor& packed, std::optional<c10::SymInt> length) {
  check_has_axis({"packed", packed});
  check_dtype({"packed", packed}, at::kByte);
  return first_elements(
      packed.unsqueeze(-1).bitwise_right_shift(bit_places(packed)).bitwise_and(1).to(at::kBool), 8,
      std::move(length));
}

// It reads the values to check them, so it is no composite.
Tensor pack_int4_op(const Tensor& x) {
  check_has_axis({"x", x});
  check_dtype({"x", x}, {at::kChar, at::kByte, at::kShort, at::kInt, at::kLong});
  const at::ScalarType type = x.scalar_type() == at::kByte ? at::kByte : at::kChar;
  const Range range(type == at::kChar, 4);
  const Tensor clamped = x.clamp(range.low, range.high);
  if (!x.is_meta() && Launcher(x.device()).can_wait() && !clamped.equal(x)) {
    const Tensor first = clamped.ne(x).nonzero()[0].cpu().contiguous();
    TORCH_CHECK(false, "x must be from ", range.low, " to ", range.high, ", but x",
                c10::IntArrayRef(first.const_data_ptr<int64_t>(), x.dim()), " is ",
                x.masked_select(clamped.ne(x))[0].item<int64_t>());
  }
  const Tensor pairs = split_groups(clamped.to(type), 2);
  return pairs.select(-1, 0).bitwise_and(15).add(pairs.select(-1, 1), 16).contiguous();
}

}  // namespace

Tensor unpack_int4(const Tensor& packed, std::optional<c10::SymInt> length) {
  check_has_axis({"packed", packed});
  check_dtype({"packed", packed}, kByteTypes);
  const int sign = packed.scalar_type() == at::kChar ? 8 : 0;
  const Tensor low = packed.bitwise_and(15).bitwise_xor(sign) - sign;
  return first_elements(at::stack({low, packed.bitwise_right_shift(4)}, -1), 2, std::move(length));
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
    return segments::call::gather(
               (by_group.is_floating_point() ? by_group : by_group.to(at::kFloat)).movedim(-1, 0),
               index)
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
                   "group_size=None) -> Tensor",
                   &dequantize);
  define_composite(library, "pack_bits(Tensor x) -> Tensor", &pack_bits);
  define_composite(library, "unpack_bits(Tensor packed, SymInt? length=None) -> Tensor",
                   &unpack_bits);
  define(library, "pack_int4(Tensor x) -> Tensor", &pack_int4_op);
  define_composite(library, "unpack_int4(Tensor packed, SymInt? length=None) -> Tensor",
                   &unpack_int4);
}

}  // namespace torch_ops::quantized
