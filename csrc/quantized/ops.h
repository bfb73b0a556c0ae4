// The family's operators as dispatcher calls, and what their host code shares.
#pragma once

#include <array>
#include <tuple>

#include "common/host.h"
#include "quantized/kernels.h"

namespace torch_ops::quantized {

inline constexpr std::array kByteTypes = {at::kChar, at::kByte};

// Whether a scale or bias asks for float64. A Python number does not.
inline bool is_wide(const OptionalTensor& x) {
  return x && x->scalar_type() == at::kDouble && !is_number(*x);
}

// A matrix of bytes whose rows are contiguous, and a view that borrows from one.
Tensor with_contiguous_rows(const Tensor& matrix);
PackedRows packed_rows(const Tensor& matrix, int64_t bits);

// The arguments of _inner_products, in the order of its schema. Scales, zero points and bias are
// numbers or matrices [rows or 1, groups or 1].
struct QuantizedProduct {
  Tensor a;          // [M, bytes]
  Tensor b;          // [N, bytes]
  OptionalTensor c;  // [M, N]
  OptionalTensor a_scale, b_scale, bias, a_zero_point, b_zero_point;
  int64_t a_bits, b_bits;
  c10::SymInt length;
  c10::SymInt group;  // 0 for none
  bool dot;
  at::ScalarType out_dtype;
};

// Turns function(QuantizedProduct) into a kernel with the schema's flat arguments.
template <auto kFunction>
Tensor with_flat_product(const Tensor& a, const Tensor& b, const OptionalTensor& c,
                         const OptionalTensor& a_scale, const OptionalTensor& b_scale,
                         const OptionalTensor& bias, const OptionalTensor& a_zero_point,
                         const OptionalTensor& b_zero_point, int64_t a_bits, int64_t b_bits,
                         c10::SymInt length, c10::SymInt group, bool dot,
                         at::ScalarType out_dtype) {
  return kFunction({a, b, c, a_scale, b_scale, bias, a_zero_point, b_zero_point, a_bits, b_bits,
                    std::move(length), std::move(group), dot, out_dtype});
}

// These are made of dispatcher calls. See conversions.cpp.
Tensor unpack_int4(const Tensor& packed, std::optional<c10::SymInt> length);
// A group longer than the row is the row. That keeps padding small, and sums of sizes in range.
c10::SymInt fitted_group(const c10::SymInt& group, const c10::SymInt& length);
// [..., K] to [..., groups, group], with zeros at the end.
Tensor split_groups(const Tensor& x, const c10::SymInt& group);
// [..., groups] to [..., length].
Tensor spread_groups(const Tensor& by_group, const c10::SymInt& group, const c10::SymInt& length);

// The size of the groups if `length` is cut into `groups`: the one given, or that of equal ones.
c10::SymInt check_groups(const char* name, const c10::SymInt& groups, const c10::SymInt& length,
                         std::optional<int64_t> group_size);

namespace call {

Tensor inner_products(const QuantizedProduct& p);

// x [M, K] is quantized by row and multiplied with the weight, whose scale is [N, groups].
Tensor quantized_linear(const Tensor& x, const Tensor& weight, const Tensor& scale,
                        const OptionalTensor& bias, int64_t bits, int64_t group);

}  // namespace call
}  // namespace torch_ops::quantized
