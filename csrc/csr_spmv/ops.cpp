#include "csr_spmv/ops.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>

#include "common/checks.h"
#include "common/registration.h"
#include "csr_spmv/plan.h"

namespace torch_ops::csr_spmv {
namespace {

struct Matrix {
  const Tensor& crow_indices;
  const Tensor& col_indices;
  const Tensor& values;
  c10::SymInt columns;
  bool transposed;
  bool planned;
  bool constant;
};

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
c10::SymInt check_product(const Matrix& a, const Tensor& x) {
  const c10::SymInt rows = check_matrix(a.crow_indices, a.col_indices, a.values, a.columns);
  check_dense({"x", x}, a.transposed ? rows : a.columns, {"x", x});
  check_dtype({"x", x}, a.values.scalar_type());
  check_device({"x", x}, {"values", a.values});
  return a.transposed ? a.columns : rows;
}

int64_t width_of(const Tensor& dense) {
  return dense.dim() == 1 ? 1 : dense.size(1);
}

// y is contiguous, and apart from the inputs.
void run_product(const Matrix& a, const Tensor& x, const Tensor& y, double alpha, double beta,
                 bool check) {
  Launcher launcher(x.device());
  const Structure given{a.crow_indices.contiguous(), a.col_indices.contiguous(),
                        a.columns.expect_int()};
  if (check && (a.transposed || y.numel() == 0)) given.check();
  if (y.numel() == 0) return;

  const auto run = [&](const Structure& structure, const Tensor& values, const Layout& layout) {
    const Tensor dense = x.contiguous();
    const Product product{dtype_of(x),
                          structure.lists(),
                          values.const_data_ptr(),
                          dense.const_data_ptr(),
                          y.data_ptr(),
                          width_of(x),
                          alpha,
                          beta};
    launcher([&](const auto& context) {
      const Faults* faults = multiply(context, product, layout);
      if (!check || !launcher.can_wait()) return;
      // The product only says that something is wrong. A pass of its own finds the first position.
      const Faults found = fetch(context, faults);
      if (found.offsets != 0 || found.columns != 0) given.check();
    });
  };
  const Tensor values = a.values.contiguous();
  if (!a.transposed) {
    const auto plan = a.planned ? find_plan(given) : nullptr;
    run(given, values, plan ? plan->layout : Layout{});
  } else if (const auto plan = a.planned ? find_transpose_plan(given) : nullptr) {
    run(plan->transpose.structure,
        a.constant ? find_reordered(plan, values) : plan->transpose.reorder(values),
        plan->plan.layout);
  } else {
    const Transpose transpose(given);
    run(transpose.structure, transpose.reorder(values), {});
  }
}

Tensor product_op(const Tensor& crow_indices, const Tensor& col_indices, const Tensor& values,
                  const Tensor& x, c10::SymInt columns, bool transposed, bool planned,
                  bool constant, bool check) {
  const Matrix a{crow_indices, col_indices, values,  std::move(columns),
                 transposed,   planned,     constant};
  const c10::SymInt length = check_product(a, x);
  std::vector<c10::SymInt> shape = x.sym_sizes().vec();
  shape[0] = length;
  Tensor y = new_output(shape, x.options());
  if (!y.is_meta()) run_product(a, x, y, 1, 0, check);
  return y;
}

void product_into_op(const Tensor& y, const Tensor& crow_indices, const Tensor& col_indices,
                     const Tensor& values, const Tensor& x, c10::SymInt columns, bool transposed,
                     bool constant, double alpha, double beta) {
  const Matrix a{crow_indices, col_indices, values, std::move(columns), transposed, true, constant};
  check_dense({"y", y}, check_product(a, x), {"x", x});
  if (y.is_meta()) return;
  at::assert_no_internal_overlap(y);
  const auto is_apart = [&](const Tensor& input) {
    return at::get_overlap_status(y, input) == at::MemOverlapStatus::No || !y.is_alias_of(input);
  };
  if (y.is_contiguous() && is_apart(x) && is_apart(values))
    return run_product(a, x, y, alpha, beta, false);
  const Tensor apart =
      beta == 0 ? at::empty(y.sizes(), y.options()) : y.clone(at::MemoryFormat::Contiguous);
  run_product(a, x, apart, alpha, beta, false);
  y.copy_(apart);
}

Tensor sample_op(const Tensor& crow_indices, const Tensor& col_indices, const Tensor& by_row,
                 const Tensor& by_column, bool planned) {
  check_rank({"by_column", by_column});
  check_dtype({"by_column", by_column}, kFloatTypes);
  const c10::SymInt rows =
      check_structure(crow_indices, col_indices, by_column.sym_size(0), {"by_column", by_column});
  check_dense({"by_row", by_row}, rows, {"by_column", by_column});
  Tensor out = new_output(col_indices.sym_sizes(), by_row.options());
  if (out.is_meta() || out.numel() == 0) return out;

  Launcher launcher(out.device());
  const Structure structure{crow_indices.contiguous(), col_indices.contiguous(), by_column.size(0)};
  const auto plan = planned ? find_plan(structure) : nullptr;
  const Tensor left = by_row.contiguous();
  const Tensor right = by_column.contiguous();
  const Sampling sampling{dtype_of(out),          structure.lists(), left.const_data_ptr(),
                          right.const_data_ptr(), out.data_ptr(),    width_of(left)};
  launcher([&](const auto& context) { sample(context, sampling, plan ? plan->layout : Layout{}); });
  return out;
}

void plan_op(const Tensor& crow_indices, const Tensor& col_indices, const Tensor& values,
             c10::SymInt columns) {
  check_matrix(crow_indices, col_indices, values, columns);
  if (!values.is_meta())
    find_plan({crow_indices.contiguous(), col_indices.contiguous(), columns.expect_int()});
}

Tensor csr_spmv(const Tensor& crow_indices, const Tensor& col_indices, const Tensor& values,
                const Tensor& x, bool check) {
  check_rank({"x", x});
  return call::csr_product(crow_indices, col_indices, values, x, x.sym_size(0), false, false, false,
                           check);
}

// Narrowing the values would take longer than the product, so mixed types meet in the wider one.
Tensor product_autocast(const Tensor& crow_indices, const Tensor& col_indices, const Tensor& values,
                        const Tensor& x, c10::SymInt columns, bool transposed, bool planned,
                        bool constant, bool check) {
  const NoAutocast no_autocast;
  const bool mixed = values.is_floating_point() && x.is_floating_point();
  const at::ScalarType type = c10::promoteTypes(values.scalar_type(), x.scalar_type());
  return call::csr_product(crow_indices, col_indices, mixed ? values.to(type) : values,
                           mixed ? x.to(type) : x, std::move(columns), transposed, planned,
                           constant, check);
}

}  // namespace

Tensor call::csr_product(const Tensor& crow_indices, const Tensor& col_indices,
                         const Tensor& values, const Tensor& x, c10::SymInt columns,
                         bool transposed, bool planned, bool constant, bool check) {
  static const auto op = find_op<decltype(csr_product)>("torch_ops::_csr_product");
  return op.call(crow_indices, col_indices, values, x, std::move(columns), transposed, planned,
                 constant, check);
}

Tensor call::csr_sample(const Tensor& crow_indices, const Tensor& col_indices, const Tensor& by_row,
                        const Tensor& by_column, bool planned) {
  static const auto op = find_op<decltype(csr_sample)>("torch_ops::_csr_sample");
  return op.call(crow_indices, col_indices, by_row, by_column, planned);
}

#define STRUCTURE "Tensor crow_indices, Tensor col_indices, "

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_composite(library,
                   "csr_spmv(" STRUCTURE "Tensor values, Tensor x, bool check=True) -> Tensor",
                   &csr_spmv);
  define(library,
         "_csr_product(" STRUCTURE
         "Tensor values, Tensor x, SymInt columns, bool transposed, bool planned, bool constant, "
         "bool check) -> Tensor",
         &product_op);
  impl_autocast(library, "_csr_product", &product_autocast);
  define(library,
         "_csr_product_into(Tensor(a!) y, " STRUCTURE
         "Tensor values, Tensor x, SymInt columns, bool transposed, bool constant, float alpha, "
         "float beta) -> ()",
         &product_into_op);
  define(library,
         "_csr_sample(" STRUCTURE "Tensor by_row, Tensor by_column, bool planned) -> Tensor",
         &sample_op);
  define(library, "_csr_plan(" STRUCTURE "Tensor values, SymInt columns) -> ()", &plan_op);
}

}  // namespace torch_ops::csr_spmv
