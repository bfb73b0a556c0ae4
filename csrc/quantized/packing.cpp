// Bits and nibbles. These are made of torch's own elementwise operators, which torch.compile fuses.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include "common/registration.h"
#include "quantized/ops.h"

namespace torch_ops::quantized {
namespace {

// How far each of a byte's bits lies from its low end.
Tensor bit_places(const Tensor& like, std::string_view bitorder) {
  const at::TensorOptions options = like.options().dtype(at::kByte);
  return check_choice("bitorder", bitorder, {"big", "little"}) == 0 ? at::arange(7, -1, -1, options)
                                                                    : at::arange(8, options);
}

Tensor first_elements(const Tensor& unpacked, int64_t in_a_byte,
                      std::optional<c10::SymInt> length) {
  Tensor flat = unpacked.flatten(-2);
  if (!length) return flat;
  TORCH_CHECK(*length >= 0 && (*length + in_a_byte - 1) / in_a_byte == unpacked.sym_size(-2),
              "length must end in the last of ", unpacked.sym_size(-2), " bytes, got ", *length);
  return flat.narrow_symint(-1, 0, *length).contiguous();
}

Tensor pack_bits(const Tensor& x, std::string_view bitorder) {
  check_has_axis({"x", x});
  const bool is_unsigned = c10::isBarebonesUnsignedType(x.scalar_type());
  return split_groups((is_unsigned ? x.to(at::kBool) : x.gt(0)).to(at::kByte), 8)
      .bitwise_left_shift(bit_places(x, bitorder))
      .sum(-1, false, at::kByte);
}

Tensor unpack_bits(const Tensor& packed, std::optional<c10::SymInt> length,
                   std::string_view bitorder) {
  check_has_axis({"packed", packed});
  check_same_codes({"packed", packed}, at::kByte);
  return first_elements(packed.unsqueeze(-1)
                            .bitwise_right_shift(bit_places(packed, bitorder))
                            .bitwise_and(1)
                            .to(at::kBool),
                        8, std::move(length));
}

// It reads the values to check them, so it is no composite.
Tensor pack_int4_op(const Tensor& given) {
  check_has_axis({"x", given});
  check_dtype({"x", given}, kIntegerTypes);
  const at::ScalarType type = c10::isSignedType(given.scalar_type()) ? at::kChar : at::kByte;
  const Tensor x =
      c10::isBarebonesUnsignedType(given.scalar_type()) ? saturated_long(given) : given;
  const Range range(type == at::kChar, 4);
  const Tensor clamped = x.clamp(range.low, range.high);
  const bool can_wait = !x.is_meta() && Launcher(x.device()).can_wait();
  if (can_wait && !clamped.equal(x)) {
    const Tensor first = clamped.ne(x).nonzero()[0].cpu().contiguous();
    TORCH_CHECK(false, "x must be from ", range.low, " to ", range.high, ", but x",
                c10::IntArrayRef(first.const_data_ptr<int64_t>(), x.dim()), " is ",
                x.masked_select(clamped.ne(x))[0].item<int64_t>());
  }
  const Tensor pairs = split_groups(clamped.to(type), 2);
  Tensor packed = pairs.select(-1, 0).bitwise_and(15).add(pairs.select(-1, 1), 16).contiguous();
  if (!can_wait && !x.is_meta())
    packed.masked_fill_(split_groups(clamped.ne(x), 2).any(-1), Range(type).low);
  return packed;
}

}  // namespace

Tensor unpack_int4(const Tensor& packed, std::optional<c10::SymInt> length) {
  check_has_axis({"packed", packed});
  check_dtype({"packed", packed}, kByteTypes);
  const int sign = packed.scalar_type() == at::kChar ? 8 : 0;
  const Tensor low = packed.bitwise_and(15).bitwise_xor(sign) - sign;
  return first_elements(at::stack({low, packed.bitwise_right_shift(4)}, -1), 2, std::move(length));
}

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_composite(library, "pack_bits(Tensor x, str bitorder='big') -> Tensor", &pack_bits);
  define_composite(library,
                   "unpack_bits(Tensor packed, SymInt? length=None, str bitorder='big') -> Tensor",
                   &unpack_bits);
  define(library, "pack_int4(Tensor x) -> Tensor", &pack_int4_op);
  define_composite(library, "unpack_int4(Tensor packed, SymInt? length=None) -> Tensor",
                   &unpack_int4);
}

}  // namespace torch_ops::quantized
