// quantized_inner_product: from its shapes and defaults to a product of two matrices.
#include <ATen/ExpandUtils.h>

#include "common/checks.h"
#include "common/registration.h"
#include "quantized/ops.h"

namespace torch_ops::quantized {
namespace {

// The largest magnitude of an element less its zero point.
int64_t largest_term(const Tensor& x, int64_t bits, bool has_zero_point) {
  if (has_zero_point) return 255;
  return bits == 1 ? 1 : x.scalar_type() == at::kChar ? 1 << (bits - 1) : (1 << bits) - 1;
}

Tensor quantized_inner_product(const Tensor& a, const Tensor& b, const OptionalTensor& c,
                               int64_t bits, std::optional<at::ScalarType> out_dtype,
                               const OptionalTensor& a_scale, const OptionalTensor& b_scale,
                               const OptionalTensor& a_zero_point,
                               const OptionalTensor& b_zero_point, const OptionalTensor& bias,
                               std::optional<int64_t> a_bits, std::optional<int64_t> group_size,
                               std::optional<c10::SymInt> length, bool dot) {
  TORCH_CHECK(a.dim() > 0, "a must have shape [..., M, K] or [K], got invalid shape []");
  TORCH_CHECK(b.dim() == 1 || b.dim() == 2, "b must have shape [N, K] or [K], got invalid shape ",
              b.sym_sizes());
  const int64_t bits_of_a = a_bits.value_or(bits);
  for (const int64_t count : {bits, bits_of_a})
    TORCH_CHECK(count == 1 || count == 4 || count == 8, "bits must be 8, 4 or 1, got ", count);
  if (bits == 1 && c10::isIntegralType(a.scalar_type(), false) && a.element_size() == 1)
    check_same_codes({"b", b}, a.scalar_type());
  const c10::SymInt elements = std::move(length).value_or(a.sym_size(-1) * (8 / bits_of_a));
  TORCH_CHECK(elements >= 0, "length must be at least 0, got ", elements);
  const c10::SymIntArrayRef a_rows = a.sym_sizes().slice(0, a.dim() - 1);
  const c10::SymIntArrayRef b_rows = b.sym_sizes().slice(0, b.dim() - 1);
  std::vector<c10::SymInt> shape = a_rows.vec();
  shape.insert(shape.end(), b_rows.begin(), b_rows.end());

  const bool is_scaled = a_scale || b_scale || bias;
  const at::ScalarType real =
      is_wide(a_scale) || is_wide(b_scale) || is_wide(bias) ? at::kDouble : at::kFloat;
  QuantizedProduct p{a.unsqueeze(0).flatten(0, -2),
                     b.unsqueeze(0).flatten(0, -2),
                     {},
                     per_row("a_scale", a_scale, a_rows, false),
                     per_row("b_scale", b_scale, b_rows, true),
                     per_row("bias", bias, b_rows, false),
                     per_row("a_zero_point", a_zero_point, a_rows, false),
                     per_row("b_zero_point", b_zero_point, b_rows, true),
                     bits_of_a,
                     bits,
                     elements,
                     0,
                     dot,
                     out_dtype.value_or(is_scaled ? real
                                        : c       ? at::kLong
                                                  : at::kInt)};
  if (c) {
    TORCH_CHECK(at::is_expandable_to(c->sym_sizes(), shape), "c must broadcast to ",
                c10::SymIntArrayRef(shape), ", got invalid shape ", c->sym_sizes());
    p.c = c->expand_symint(shape).reshape_symint({p.a.sym_size(0), p.b.sym_size(0)});
  }
  for (const auto& [name, x] :
       {std::pair{"b_scale", p.b_scale}, {"b_zero_point", p.b_zero_point}}) {
    if (x && x->dim() == 2 && x->sym_size(1) != 1)
      p.group = check_groups(name, x->sym_size(1), elements, group_size);
  }

  if (p.out_dtype == at::kInt && !is_scaled && !c) {
    const int64_t longest = std::numeric_limits<int32_t>::max() /
                            largest_term(a, bits_of_a, a_zero_point.has_value()) /
                            largest_term(b, bits, b_zero_point.has_value());
    TORCH_CHECK(elements.sym_le(longest).expect_true(__FILE__, __LINE__), "K must be at most ",
                longest, " for these types, or int32 could overflow, got ", elements,
                ". Pass out_dtype=torch.int64");
  }
  return call::inner_products(p).view_symint(shape);
}

}  // namespace

OptionalTensor per_row(const char* name, const OptionalTensor& x, c10::SymIntArrayRef rows,
                       bool may_have_groups) {
  if (!x || is_number(*x)) return x;
  const c10::SymIntArrayRef shape = x->sym_sizes();
  if (x->dim() <= 1 && x->sym_numel() == 1) return x->reshape({1, 1});
  if (shape == rows) return x->reshape({-1, 1});
  TORCH_CHECK(shape.size() == rows.size() + 1 && shape.slice(0, rows.size()) == rows &&
                  (may_have_groups || shape.back() == 1),
              name, " must be one number, or have shape ", rows,
              may_have_groups ? " with or without an axis of groups" : "", ", got invalid shape ",
              shape);
  return x->unsqueeze(0).flatten(0, -2);
}

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_composite(
      library,
      "quantized_inner_product(Tensor a, Tensor b, Tensor? c=None, int bits=8, ScalarType? "
      "out_dtype=None, Tensor? a_scale=None, Tensor? b_scale=None, Tensor? a_zero_point=None, "
      "Tensor? b_zero_point=None, Tensor? bias=None, int? a_bits=None, int? group_size=None, "
      "SymInt? length=None, bool dot=False) -> Tensor",
      &quantized_inner_product);
}

}  // namespace torch_ops::quantized
