// basis_conv, and the basis of KPConv.
//
// As in ops.h, sum(grad * output) is linear in each operand, of which the basis is a fourth. One
// operator gives its derivative by any of them, so its own derivatives are further calls of it.
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include "common/autograd.h"
#include "common/checks.h"
#include "common/registration.h"
#include "continuous_conv/stages.h"

namespace torch_ops::continuous_conv {
namespace {

constexpr std::array kOperandNames = {"grad", "features", "filters", "basis"};
constexpr size_t kOperands = kOperandNames.size();
constexpr size_t kBasis = 3;
using Flags = std::array<bool, kOperands>;

struct BasisConvolution {
  OptionalTensor grad;  // [M, Cout]; absent if only the output is wanted
  Tensor features;      // [N, Cin]
  Tensor filters;       // [K, Cin, Cout]
  Tensor basis;         // [E, K]
  Tensor index;
  Tensor row_splits;
  bool check = false;
  bool spare = false;
  c10::List<bool> wanted;  // by operand

  auto fields() {
    return std::tie(grad, features, filters, basis, index, row_splits, check, spare, wanted);
  }
};

// Returns the number of rows.
c10::SymInt check_arguments(const BasisConvolution& c) {
  const Arg features{"features", c.features};
  check_shape({"filters", c.filters}, {"K", "Cin", "Cout"});
  check_operands(c.features, c.filters);
  check_index({"neighbors.index", c.index}, features);
  c10::SymInt rows = check_row_splits({"neighbors.row_splits", c.row_splits}, features);
  check_shape({"basis", c.basis}, {c.index.sym_size(0), c.filters.sym_size(0)});
  check_real({"basis", c.basis}, c.features);
  TORCH_CHECK(c.wanted.size() == kOperands, "wanted must hold ", kOperands, " flags, got ",
              c.wanted.size());
  TORCH_CHECK(c.grad || !(c.wanted[kFeatures] || c.wanted[kFilters] || c.wanted[kBasis]),
              "grad must be given for a gradient, got None");
  check_grad(c.grad, rows, c.features, c.filters);
  return rows;
}

Tensors basis_convolve_op(const BasisConvolution& c) {
  const c10::SymInt rows = check_arguments(c);
  const at::TensorOptions like = c.features.options();
  const at::ScalarType real = accumulation_type(c.features.scalar_type());
  std::array<Tensor, kOperands> results;
  if (c.wanted[kGrad]) results[kGrad] = at::empty_symint({rows, c.filters.sym_size(2)}, like);
  if (c.wanted[kFeatures]) results[kFeatures] = at::empty_symint(c.features.sym_sizes(), like);
  if (c.wanted[kFilters]) results[kFilters] = at::empty_symint(c.filters.sym_sizes(), like);
  if (c.wanted[kBasis]) results[kBasis] = at::empty_symint(c.basis.sym_sizes(), like.dtype(real));
  if (c.features.is_meta()) return defined_ones(results);

  const NoAutocast no_autocast;
  const Launcher launcher(c.features.device());
  const Tensor row_splits = c.row_splits.contiguous();
  if (c.check)
    segments::check_lists_data(c.index.contiguous(), row_splits, c.features.size(0), {}, c.spare);
  OwnedGeometry geometry(c.basis.to(real), c.index, row_splits, c.features.size(0), c.spare);
  const Operands operands{c.grad.value_or(Tensor()), c.features, c.filters};
  if (c.wanted[kBasis]) {
    run_edge_gradients(geometry, operands, {Tensor(), Tensor(), Tensor(), results[kBasis]});
    if (c.spare) segments::clear_spare_room(results[kBasis], row_splits);
  }
  run_convolution(geometry, operands, {results[kGrad], results[kFeatures], results[kFilters]});
  if (c.spare && c.wanted[kFilters])
    segments::poison_if_incomplete(results[kFilters], row_splits, c.index.numel());
  return defined_ones(results);
}

// The results `wanted` of a call whose lists have been checked, with one operand replaced.
std::array<Tensor, kOperands> run_with(const Call& call, size_t operand, const Tensor& value,
                                       Flags wanted) {
  wanted[operand] = false;  // that result does not depend on it
  if (wanted == Flags{}) return {};
  const c10::List<bool> list(wanted);
  return in_places<kOperands>(
      call.with(kOperandNames[operand], value).with("check", false).with("wanted", list).run(),
      list);
}

void basis_convolve_backward(Backward& b) {
  const auto arrived = in_places<kOperands>(b.grads, b["wanted"].toBoolList());
  const Flags wanted{b.wants("grad"), b.wants("features"), b.wants("filters"), b.wants("basis")};
  for (size_t operand = 0; operand < kOperands; ++operand) {
    if (!arrived[operand].defined()) continue;
    const auto parts = run_with(b, operand, arrived[operand], wanted);
    for (size_t other = 0; other < kOperands; ++other) {
      if (parts[other].defined()) b.add(kOperandNames[other], parts[other]);
    }
  }
}

void basis_convolve_forward(Forward& f) {
  const c10::List<bool> list = f["wanted"].toBoolList();
  const Flags wanted{list[0], list[1], list[2], list[3]};
  for (size_t operand = 0; operand < kOperands; ++operand) {
    const Tensor& tangent = f.tangent(kOperandNames[operand]);
    if (tangent.defined()) add_tangents(f, run_with(f, operand, tangent, wanted), list);
  }
}

template <bool kAutocast>
Tensor basis_conv(const Tensor& features, const Tensor& filters, const Tensor& basis,
                  const Tensor& index, const Tensor& row_splits, bool check, bool spare) {
  static const auto op = find_boxed_op("torch_ops::_basis_convolve");
  const NoAutocast no_autocast;
  const auto operand = [](const Tensor& x) { return kAutocast ? to_autocast_type(x) : x; };
  const BasisConvolution c{{},
                           operand(features),
                           operand(filters),
                           kAutocast ? to_float32(basis) : basis,
                           index,
                           row_splits,
                           check,
                           spare,
                           c10::List<bool>(Flags{true})};
  check_arguments(c);
  return boxed(op, c).run_one();
}

// max(0, 1 - |displacement[e] - points[k]|), as [E, K].
Tensor influences_op(const Tensor& displacement, const Tensor& points) {
  const Arg like{"displacement", displacement};
  const int dimensions = neighbors::check_dimensions(like, "E");
  check_dtype(like, {at::kFloat, at::kDouble});
  check_shape({"kernel_points", points}, {"K", dimensions});
  check_dtype({"kernel_points", points}, displacement.scalar_type());
  check_device({"kernel_points", points}, like);
  Tensor out =
      at::empty_symint({displacement.sym_size(0), points.sym_size(0)}, displacement.options());
  if (out.is_meta() || out.numel() == 0) return out;
  const Tensor from = displacement.contiguous(), to = points.contiguous();
  Launcher(out.device())([&](const auto& context) {
    influences(context, {dtype_of(out), out.size(0), out.size(1), dimensions, from.const_data_ptr(),
                         to.const_data_ptr(), out.data_ptr()});
  });
  return out;
}

// For each axis, the influences' derivatives by the displacement, [E, K]. They are 0 on a kernel
// point.
Tensors influence_slopes(const Call& call) {
  const Tensor from = call.tensor("displacement"), to = call.tensor("points");
  Tensors slopes;
  Tensor squares;
  for (int64_t a = 0; a < from.sym_size(1); ++a) {
    const Tensor& apart = slopes.emplace_back(to.select(1, a) - from.select(1, a).unsqueeze(1));
    squares = a == 0 ? apart.square() : squares.addcmul(apart, apart);
  }
  const Tensor is_flat = squares.ge(1).logical_or(squares.lt(1e-20));
  const Tensor inverse = squares.masked_fill(is_flat, 1).rsqrt().masked_fill(is_flat, 0);
  for (Tensor& slope : slopes) slope = slope * inverse;
  return slopes;
}

void influences_backward(Backward& b) {
  Tensors by_edge, by_point;
  for (const Tensor& slope : influence_slopes(b)) {
    const Tensor pull = slope * b.grads[0];
    if (b.wants("displacement")) by_edge.push_back(pull.sum(1));
    if (b.wants("points")) by_point.push_back(-pull.sum(0));
  }
  if (!by_edge.empty()) b.add("displacement", at::stack(by_edge, 1));
  if (!by_point.empty()) b.add("points", at::stack(by_point, 1));
}

void influences_forward(Forward& f) {
  const Tensor from = f.tangent_or_zeros("displacement"), to = f.tangent_or_zeros("points");
  int64_t a = 0;
  for (const Tensor& slope : influence_slopes(f)) {
    f.add(slope * (from.select(1, a).unsqueeze(1) - to.select(1, a)));
    ++a;
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define(
      library,
      "_basis_convolve(Tensor? grad, Tensor features, Tensor filters, Tensor basis, Tensor index, "
      "Tensor row_splits, bool check, bool spare, bool[4] wanted) -> Tensor[]",
      Boxed<BasisConvolution, basis_convolve_op>{});
  impl_autograd(library, "_basis_convolve",
                {nullptr, basis_convolve_backward, basis_convolve_forward});
  define_composite(library,
                   "basis_conv(Tensor features, Tensor filters, Tensor basis, Tensor index, "
                   "Tensor row_splits, bool check=True, bool spare=False) -> Tensor",
                   &basis_conv<false>);
  impl_autocast(library, "basis_conv", &basis_conv<true>);
  define(library, "_influences(Tensor displacement, Tensor points) -> Tensor", &influences_op);
  impl_autograd(library, "_influences", {nullptr, influences_backward, influences_forward});
}

}  // namespace torch_ops::continuous_conv
