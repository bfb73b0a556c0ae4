// Bits, nibbles and saturating casts: the conversions without a scale.
#include <ATen/ops/empty_like.h>

#include "common/registration.h"
#include "quantized/ops.h"

namespace torch_ops::quantized {
namespace {

bool is_little(std::string_view bitorder) {
  return check_choice("bitorder", bitorder, {"big", "little"}) == 1;
}

void check_real_or_integer(Arg x) {
  x.tensor.is_floating_point() ? check_dtype(x, kFloatTypes) : check_dtype(x, kIntegerTypes);
}

// With rows of `elements`, which hold `length` values.
Tensor converted(const Tensor& x, const c10::SymInt& length, const c10::SymInt& elements,
                 at::ScalarType type, const Packing& packing) {
  c10::SymDimVector shape(x.sym_sizes());
  shape.back() = elements;
  Tensor out = new_output(shape, x.options().dtype(type));
  if (out.is_meta()) return out;
  // Rows of whole bytes run on into each other.
  const bool is_flat = x.is_contiguous() && length % (8 / packing.bits) == 0;
  run_conversion(is_flat ? x.view(-1) : x, out,
                 is_flat ? std::max(x.numel(), out.numel()) : length.expect_int(), 0, packing);
  return out;
}

Tensor unpacked(const Tensor& packed, std::optional<c10::SymInt> given, at::ScalarType type,
                const Packing& packing) {
  const c10::SymInt bytes = packed.sym_size(-1), in_a_byte = 8 / packing.bits;
  const c10::SymInt length = std::move(given).value_or(bytes * in_a_byte);
  TORCH_CHECK(length >= 0 && (length + in_a_byte - 1) / in_a_byte == bytes,
              "length must end in the last of ", bytes, " bytes, got ", length);
  return converted(packed, length, length, type, packing);
}

Tensor pack_bits_op(const Tensor& x, std::string_view bitorder) {
  check_has_axis({"x", x});
  if (x.scalar_type() != at::kBool) check_real_or_integer({"x", x});
  const bool is_direct = x.is_floating_point() || x.element_size() == 1;
  const Tensor source = is_direct                            ? x
                        : c10::isSignedType(x.scalar_type()) ? x.gt(0)
                                                             : x.to(at::kBool);
  return converted(source, x.sym_size(-1), (x.sym_size(-1) + 7) / 8, at::kByte,
                   {1, false, is_little(bitorder), nullptr});
}

Tensor unpack_bits_op(const Tensor& packed, std::optional<c10::SymInt> length,
                      std::string_view bitorder) {
  check_has_axis({"packed", packed});
  check_same_codes({"packed", packed}, at::kByte);
  return unpacked(packed, std::move(length), at::kBool, {1, true, is_little(bitorder), nullptr});
}

// The kernels take int32 and int64, and bytes where those fit.
Tensor common_integers(const Tensor& x, bool keeps_bytes) {
  if (x.element_size() == 1 && keeps_bytes) return x;
  return x.element_size() < 4          ? x.to(at::kInt)
         : x.scalar_type() == at::kInt ? x
                                       : saturated_long(x);
}

Tensor pack_int4_op(const Tensor& given) {
  check_has_axis({"x", given});
  check_dtype({"x", given}, kIntegerTypes);
  const at::ScalarType type = c10::isSignedType(given.scalar_type()) ? at::kChar : at::kByte;
  const Tensor x = common_integers(given, true);
  const bool can_wait = !x.is_meta() && Launcher(x.device()).can_wait();
  const Tensor fault = can_wait ? new_faults(1, x.device()) : Tensor();
  Tensor packed = converted(x, x.sym_size(-1), (x.sym_size(-1) + 1) / 2, type,
                            {4, false, true, can_wait ? fault.data_ptr<int64_t>() : nullptr});
  if (can_wait && fault.item<int64_t>() != kNoFault) {
    const Range range(type == at::kChar, 4);
    const Tensor is_bad = x.clamp(range.low, range.high).ne(x);
    const Tensor first = is_bad.nonzero()[0].cpu().contiguous();
    TORCH_CHECK(false, "x must be from ", range.low, " to ", range.high, ", but x",
                c10::IntArrayRef(first.const_data_ptr<int64_t>(), x.dim()), " is ",
                x.masked_select(is_bad)[0].item<int64_t>());
  }
  return packed;
}

Tensor unpack_int4_op(const Tensor& packed, std::optional<c10::SymInt> length) {
  check_has_axis({"packed", packed});
  check_dtype({"packed", packed}, kByteTypes);
  return unpacked(packed, std::move(length), packed.scalar_type(), {4, true, true, nullptr});
}

Tensor saturate_cast_op(const Tensor& x, at::ScalarType dtype) {
  check_type("dtype", dtype, {at::kChar, at::kByte, at::kShort, at::kUInt16, at::kInt, at::kLong});
  if (x.scalar_type() == at::kBool) return x.to(dtype);
  check_real_or_integer({"x", x});
  // A dense tensor keeps its layout, and is one row in the order of memory.
  Tensor out = x.is_contiguous() ? new_output(x.sym_sizes(), x.options().dtype(dtype))
                                 : at::empty_like(x, x.options().dtype(dtype));
  if (out.is_meta()) return out;
  Tensor source = x.is_floating_point() ? x : common_integers(x, false);
  if (source.strides() != out.strides())
    source = at::empty_like(out, source.options()).copy_(source);
  run_conversion(source.as_strided({x.numel()}, {1}), out, x.numel(), 0, Saturating{});
  return out;
}

}  // namespace

Tensor call::unpack_int4(const Tensor& packed, std::optional<c10::SymInt> length) {
  static const auto op = find_op<decltype(unpack_int4_op)>("torch_ops::unpack_int4");
  return op.call(packed, std::move(length));
}

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define(library, "pack_bits(Tensor x, str bitorder='big') -> Tensor", &pack_bits_op);
  define(library, "unpack_bits(Tensor packed, SymInt? length=None, str bitorder='big') -> Tensor",
         &unpack_bits_op);
  define(library, "pack_int4(Tensor x) -> Tensor", &pack_int4_op);
  define(library, "unpack_int4(Tensor packed, SymInt? length=None) -> Tensor", &unpack_int4_op);
  define(library, "saturate_cast(Tensor x, ScalarType dtype) -> Tensor", &saturate_cast_op);
}

}  // namespace torch_ops::quantized
