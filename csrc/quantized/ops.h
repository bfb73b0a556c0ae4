// The family's operators as dispatcher calls, and what their host code shares.
#pragma once

#include <array>
#include <tuple>

#include "common/call.h"
#include "common/checks.h"
#include "quantized/kernels.h"

namespace torch_ops::quantized {

inline constexpr std::array kByteTypes = {at::kChar, at::kByte};

// Of an integer type, or of so many bits.
struct Range {
  int64_t low;
  int64_t high;

  Range(bool is_signed, int64_t bits)
      : low(is_signed ? static_cast<int64_t>(~uint64_t{0} << (bits - 1)) : 0),
        high(is_signed ? ~low : (int64_t{1} << bits) - 1) {}
  explicit Range(at::ScalarType type)
      : Range(c10::isSignedType(type), 8 * static_cast<int64_t>(c10::elementSize(type))) {}
};

inline void check_has_axis(Arg x) {
  TORCH_CHECK(x.tensor.dim() > 0, x.name, " must have shape [..., K], got invalid shape []");
}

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
  int64_t a_bits = 8, b_bits = 8;
  c10::SymInt length;
  c10::SymInt group;  // 0 for none
  bool dot = false;
  at::ScalarType out_dtype = at::kInt;

  auto fields() {
    return std::tie(a, b, c, a_scale, b_scale, bias, a_zero_point, b_zero_point, a_bits, b_bits,
                    length, group, dot, out_dtype);
  }
};

// int8 bits may be bytes seen as signed, or bytes less 128, so they never go with uint8 ones.
void check_same_codes(Arg codes, at::ScalarType type);

// A scale, zero point or bias as a matrix [rows or 1, groups or 1]; a number stays one. `rows` is
// the shape of its operand without the last axis.
OptionalTensor per_row(const char* name, const OptionalTensor& x, c10::SymIntArrayRef rows,
                       bool may_have_groups);

// It borrows from such a matrix.
inline PerRow per_row_view(const Tensor& matrix) {
  return {matrix.const_data_ptr(), matrix.size(0) > 1 ? matrix.stride(0) : 0,
          matrix.size(1) > 1 ? matrix.stride(1) : 0};
}

// Checks such a matrix, which has to be beside `like`.
void check_per_row(const char* name, const OptionalTensor& x, c10::ArrayRef<at::ScalarType> types,
                   const c10::SymInt& rows, const c10::SymInt& groups, Arg like);

// A matrix of `length` values in each row.
void check_packed(Arg x, int64_t bits, const c10::SymInt& length, Arg like);

// Converts the rows along the last axis, of `length` values each, into a contiguous tensor. `group`
// is 0 for none.
void run_conversion(const Tensor& from, const Tensor& to, int64_t length, int64_t group,
                    const Conversion&);

// [..., K] as [rows, K].
inline Tensor as_matrix(const Tensor& x) {
  return x.dim() == 2 ? x : x.unsqueeze(0).flatten(0, -2);
}

// The operators themselves, below the dispatcher.
Tensors inner_products_op(const QuantizedProduct&);
Tensor dequantize_op(const Tensor& values, const Tensor& scale, const OptionalTensor& zero_point,
                     int64_t bits, c10::SymInt length, c10::SymInt group, at::ScalarType dtype);

// These are made of dispatcher calls. See conversions.cpp.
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

// See wide_mm in host.h.
Tensor wide_mm(const Tensor& a, const Tensor& b);

Tensor unpack_int4(const Tensor& packed, std::optional<c10::SymInt> length);

// Rows of packed values, [rows, length] in all, with a scale and a zero point as per_row makes
// them. `group` is 0 if neither has groups.
Tensor dequantize(const Tensor& values, const Tensor& scale, const OptionalTensor& zero_point,
                  int64_t bits, c10::SymInt length, c10::SymInt group, at::ScalarType dtype);

}  // namespace call
}  // namespace torch_ops::quantized
