#include "csr_spmv/ops.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>

#include "common/checks.h"
#include "common/registration.h"
#include "csr_spmv/structure.h"

namespace torch_ops::csr_spmv {
namespace {

// Returns the number of rows.
c10::SymInt check_structure(const Tensor& crow_indices, const Tensor& col_indices,
                            const c10::SymInt& columns, Arg like) {
  check_index({"col_indices", col_indices}, like);
  check_point_count("columns", columns);
  return check_row_splits({"crow_indices", crow_indices}, like);
}

c10::SymInt check_matrix(const Tensor& crow_indices, const Tensor& col_indices,
                         const Tensor& values, const c10::SymInt& columns) {
  c10::SymInt rows =
      check_structure(crow_indices, col_indices, columns, {"crow_indices", crow_indices});
  check_dtype({"values", values}, kFloatTypes);
  check_device({"values", values}, {"crow_indices", crow_indices});
  check_shape({"values", values}, {col_indices.sym_size(0)});
  return rows;
}

void check_rank(Arg dense) {
  TORCH_CHECK(dense.tensor.dim() == 1 || dense.tensor.dim() == 2, dense.name,
              " must have shape [n] or [n, k], got invalid shape ", dense.tensor.sym_sizes());
}

// Like `like`, with another length.
void check_dense(Arg dense, const c10::SymInt& length, Arg like) {
  check_rank(like);
  if (like.tensor.dim() == 1) {
    check_shape(dense, {length});
  } else {
    check_shape(dense, {length, like.tensor.sym_size(1)});
  }
  check_dtype(dense, like.tensor.scalar_type());
  check_device(dense, like);
}

// Returns the length of the product.
c10::SymInt check_product(const CsrProduct& a) {
  const Tensor& x = a.x;
  const c10::SymInt rows = check_matrix(a.crow_indices, a.col_indices, a.values, a.columns);
  check_dense({"x", x}, a.transposed ? rows : a.columns, {"x", x});
  check_dtype({"x", x}, a.values.scalar_type());
  check_device({"x", x}, {"values", a.values});
  const c10::SymInt length = a.transposed ? a.columns : rows;
  if (a.bias) {
    check_shape({"x", x}, {"n"});
    check_dense({"bias", *a.bias}, length, {"x", x});
  }
  return length;
}

int64_t width_of(const Tensor& dense) {
  return dense.dim() == 1 ? 1 : dense.size(1);
}

// y is contiguous, and apart from the inputs.
void run_product(const CsrProduct& a, const Tensor& y, double alpha, double beta) {
  Launcher launcher(y.device());
  const Structure given{a.crow_indices.contiguous(), a.col_indices.contiguous(),
                        a.columns.expect_int()};
  const bool checks = a.check && !a.planned;
  if (checks && (a.transposed || y.numel() == 0)) given.check();
  if (y.numel() == 0) return;

  const auto encoded = a.is_fixed() ? find_encoded(given, a.transposed) : nullptr;
  if (a.planned && !encoded) given.check_once();
  const Layout layout = encoded ? encoded->layout : Layout{};
  const Tensor x = a.x.contiguous();
  const Plan plan = planned([&](const Overrides& overrides) {
    return plan_product({.rows = y.size(0),
                         .columns = x.size(0),
                         .entries = a.values.numel(),
                         .k = width_of(x),
                         .sum_bytes = std::max<int64_t>(x.element_size(), 4),
                         .has_slices = layout.slices.slices != nullptr,
                         .has_panels = layout.panels.starts != nullptr,
                         .is_live = a.planned && !encoded,
                         .lacks_transpose = a.transposed && !encoded},
                        launcher.chip(), overrides);
  });

  Structure structure = given;
  Tensor values = a.values.contiguous();
  if (a.transposed && plan.choice.kernel != Kernel::Columns) {
    const Transpose transpose = encoded ? encoded->transpose : Transpose::of(given, a.planned);
    structure = transpose.structure;
    values = encoded && a.constant ? find_reordered(encoded, values) : transpose.reorder(values);
  }
  const Tensor addend = a.bias ? a.bias->contiguous() : y;
  const Product product{dtype_of(x),
                        structure.lists(),
                        values.const_data_ptr(),
                        x.const_data_ptr(),
                        y.data_ptr(),
                        width_of(x),
                        alpha,
                        beta,
                        addend.const_data_ptr()};
  launcher([&](const auto& context) {
    const Faults* faults = multiply(context, product, layout, plan);
    if (faults == nullptr || (!y.is_cpu() && (!checks || !launcher.can_wait()))) return;
    // The product only says that something is wrong. A pass of its own finds the first position.
    const Faults found = fetch(context, faults);
    if ((checks || a.planned) && (found.offsets != 0 || found.columns != 0)) given.check();
  });
}

Tensors product_op(const CsrProduct& a) {
  const c10::SymInt length = check_product(a);
  std::vector<c10::SymInt> shape = a.x.sym_sizes().vec();
  shape[0] = length;
  const Tensor y = new_output(shape, a.x.options());
  if (!y.is_meta()) run_product(a, y, 1, a.bias ? 1 : 0);
  return {y};
}

void product_into_op(const Tensor& y, const Tensor& crow_indices, const Tensor& col_indices,
                     const Tensor& values, const Tensor& x, c10::SymInt columns, bool transposed,
                     bool constant, double alpha, double beta, bool fixed) {
  const CsrProduct a{crow_indices, col_indices, values,   x,     std::move(columns),
                     transposed,   true,        constant, false, fixed};
  check_dense({"y", y}, check_product(a), {"x", x});
  if (y.is_meta()) return;
  at::assert_no_internal_overlap(y);
  const auto is_apart = [&](const Tensor& input) {
    return at::get_overlap_status(y, input) == at::MemOverlapStatus::No || !y.is_alias_of(input);
  };
  if (y.is_contiguous() && is_apart(x) && is_apart(values)) return run_product(a, y, alpha, beta);
  const Tensor apart =
      beta == 0 ? at::empty(y.sizes(), y.options()) : y.clone(at::MemoryFormat::Contiguous);
  run_product(a, apart, alpha, beta);
  y.copy_(apart);
}

Tensor sddmm_op(const Tensor& crow_indices, const Tensor& col_indices, const Tensor& by_row,
                const Tensor& by_column, bool planned, bool fixed) {
  check_rank({"by_column", by_column});
  check_dtype({"by_column", by_column}, kFloatTypes);
  const c10::SymInt rows =
      check_structure(crow_indices, col_indices, by_column.sym_size(0), {"by_column", by_column});
  check_dense({"by_row", by_row}, rows, {"by_column", by_column});
  Tensor out = new_output(col_indices.sym_sizes(), by_row.options());
  if (out.is_meta() || out.numel() == 0) return out;

  Launcher launcher(out.device());
  const Structure structure{crow_indices.contiguous(), col_indices.contiguous(), by_column.size(0)};
  const auto encoded = planned && fixed ? find_encoded(structure, false) : nullptr;
  const Tensor left = by_row.contiguous();
  const Tensor right = by_column.contiguous();
  const Sampling sampling{dtype_of(out),          structure.lists(), left.const_data_ptr(),
                          right.const_data_ptr(), out.data_ptr(),    width_of(left)};
  launcher(
      [&](const auto& context) { sddmm(context, sampling, encoded ? encoded->layout : Layout{}); });
  return out;
}

void plan_op(const Tensor& crow_indices, const Tensor& col_indices, const Tensor& values,
             c10::SymInt columns, bool fixed) {
  check_matrix(crow_indices, col_indices, values, columns);
  if (values.is_meta()) return;
  const Structure structure{crow_indices.contiguous(), col_indices.contiguous(),
                            columns.expect_int()};
  fixed ? static_cast<void>(find_encoded(structure, false)) : structure.check();
}

// Integer values meet x in at least float32, which holds all that 16 bits would round or overflow.
Tensor csr_spmv(const Tensor& crow_indices, const Tensor& col_indices, const Tensor& values,
                const Tensor& x, bool check) {
  check_rank({"x", x});
  const bool widens = c10::isIntegralType(values.scalar_type(), true) && x.is_floating_point();
  const Tensor real = widens ? to_float32(x) : x;
  const Tensor y = call::product({as_index(crow_indices), as_index(col_indices),
                                  widens ? values.to(real.scalar_type()) : values, real,
                                  x.sym_size(0), false, false, false, check});
  return widens ? y.to(x.scalar_type()) : y;
}

// Narrowing the values would take longer than the product, so mixed types meet in the wider one.
Tensors product_autocast(const CsrProduct& given) {
  const NoAutocast no_autocast;
  CsrProduct p = given;
  if (p.values.is_floating_point() && p.x.is_floating_point()) {
    const at::ScalarType type = c10::promoteTypes(p.values.scalar_type(), p.x.scalar_type());
    p.values = p.values.to(type), p.x = p.x.to(type);
    if (p.bias) p.bias = p.bias->to(type);
  }
  return {call::product(std::move(p))};
}

}  // namespace

Tensor call::product(CsrProduct p) {
  static const auto op = find_boxed_op("torch_ops::_csr_product");
  return boxed(op, std::move(p)).run_one();
}

Tensor call::sddmm(const Tensor& crow_indices, const Tensor& col_indices, const Tensor& by_row,
                   const Tensor& by_column, bool planned, bool fixed) {
  static const auto op = find_op<decltype(call::sddmm)>("torch_ops::_csr_sample");
  return op.call(crow_indices, col_indices, by_row, by_column, planned, fixed);
}

#define STRUCTURE "Tensor crow_indices, Tensor col_indices, "

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_composite(library,
                   "csr_spmv(" STRUCTURE "Tensor values, Tensor x, bool check=True) -> Tensor",
                   &csr_spmv);
  define(library,
         "_csr_product(" STRUCTURE
         "Tensor values, Tensor x, SymInt columns, bool transposed, bool planned, bool constant, "
         "bool check, bool fixed=False, Tensor? bias=None) -> Tensor",
         Boxed<CsrProduct, product_op>{});
  impl_autocast(library, "_csr_product", Boxed<CsrProduct, product_autocast>{});
  define(library,
         "_csr_product_into(Tensor(a!) y, " STRUCTURE
         "Tensor values, Tensor x, SymInt columns, bool transposed, bool constant, float alpha, "
         "float beta, bool fixed=False) -> ()",
         &product_into_op);
  define(library,
         "_csr_sample(" STRUCTURE
         "Tensor by_row, Tensor by_column, bool planned, bool fixed=False) -> Tensor",
         &sddmm_op);
  define(library, "_csr_plan(" STRUCTURE "Tensor values, SymInt columns, bool fixed=False) -> ()",
         &plan_op);
}

}  // namespace torch_ops::csr_spmv
