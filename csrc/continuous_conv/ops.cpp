#include "continuous_conv/ops.h"

#include <ATen/ops/empty.h>

#include "common/checks.h"
#include "common/registration.h"
#include "continuous_conv/stages.h"

#include "segments/ops.h"

namespace torch_ops::continuous_conv {
namespace {

// These keep a filter's cells, and its channels with their padding, within int32.
constexpr int64_t kMaxFilterSize = 1024;
constexpr int64_t kMaxChannels = 1 << 30;

void check_extents(const Convolution& c) {
  const Arg extents{"extents", c.extents};
  if (c.extents.dim() == 0) {
    check_dtype(extents, {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kInt, at::kLong});
    if (!is_number(c.extents)) check_device(extents, {"features", c.features});
    return;
  }
  const c10::SymInt points = (c.transposed ? c.inp_positions : c.out_positions).sym_size(0);
  const c10::SymIntArrayRef shape = c.extents.sym_sizes();
  TORCH_CHECK((shape.size() == 1 || (shape.size() == 2 && (shape[1] == 1 || shape[1] == 3))) &&
                  (shape[0] == 1 || shape[0] == points),
              "extents must be a number or have shape [P], [P, 1] or [P, 3], where P is 1 or the "
              "number of ",
              c.transposed ? "input" : "output", " points, ", points, ", got invalid shape ",
              shape);
  check_real(extents, c.features);
}

}  // namespace

// Of the features' type, of float32 beside 16-bit features, or of float64 beside any.
void check_real(Arg arg, const Tensor& features) {
  const at::ScalarType type = features.scalar_type();
  if (arg.tensor.scalar_type() == at::kDouble) {
    check_dtype(arg, at::kDouble);
  } else if (accumulation_type(type) == type) {
    check_dtype(arg, type);
  } else {
    check_dtype(arg, {at::kFloat, type});
  }
  check_device(arg, {"features", features});
}

void check_real_vector(const char* name, const OptionalTensor& vector, const c10::SymInt& size,
                       const Tensor& features) {
  if (!vector) return;
  check_shape({name, *vector}, {size});
  check_real({name, *vector}, features);
}

void check_operands(const Tensor& features, const Tensor& filters) {
  check_dtype({"features", features}, kFloatTypes);
  check_dtype({"filters", filters}, features.scalar_type());
  check_device({"filters", filters}, {"features", features});
  for (int axis = 0; axis < filters.dim(); ++axis) {
    const int64_t size = filters.sym_size(axis).maybe_as_int().value_or(1);
    TORCH_CHECK(
        axis + 2 < filters.dim() ? 1 <= size && size <= kMaxFilterSize : size <= kMaxChannels,
        "filters must have from 1 to ", kMaxFilterSize, " cells along each axis and at most ",
        kMaxChannels, " channels, got invalid shape ", filters.sym_sizes());
  }
  check_shape({"features", features}, {"N", filters.sym_size(-2)});
  check_point_count("features", features.sym_size(0));
}

void check_grad(const OptionalTensor& grad, const c10::SymInt& rows, const Tensor& features,
                const Tensor& filters) {
  if (!grad) return;
  check_shape({"grad", *grad}, {rows, filters.sym_size(-1)});
  check_dtype({"grad", *grad}, features.scalar_type());
  check_device({"grad", *grad}, {"features", features});
}

FilterOptions check_convolution(const Convolution& c) {
  const Arg features{"features", c.features};
  check_shape({"filters", c.filters}, {"Kz", "Ky", "Kx", "Cin", "Cout"});
  check_operands(c.features, c.filters);

  check_shape({"inp_positions", c.inp_positions}, {c.features.sym_size(0), 3});
  check_real({"inp_positions", c.inp_positions}, c.features);
  check_shape({"out_positions", c.out_positions}, {"M", 3});
  check_real({"out_positions", c.out_positions}, c.features);
  const c10::SymInt outputs = c.out_positions.sym_size(0);
  check_index({"neighbors.index", c.index}, features);
  check_row_splits({"neighbors.row_splits", c.row_splits}, features);
  check_shape({"neighbors.row_splits", c.row_splits}, {outputs + 1});

  check_extents(c);
  check_real_vector("offset", c.offset, 3, c.features);
  if (c.period) {
    neighbors::check_period(*c.period, 3, {"out_row_splits", c.out_row_splits}, features);
    check_real({"period", *c.period}, c.features);
  }
  TORCH_CHECK(
      !c.out_row_splits || (c.period && c.period->dim() == 2),
      "out_row_splits must be None without a period for each cloud, since the lists keep the "
      "clouds apart, got a tensor");
  check_real_vector("neighbors_importance", c.weights, c.index.sym_size(0), c.features);
  if (c.motion) {
    check_shape({"motion", *c.motion},
                {c.index.sym_size(0), c.motion->dim() == 3 ? 3 * c.motions() : 3, 3});
    check_real({"motion", *c.motion}, c.features);
  }
  check_grad(c.grad, outputs, c.features, c.filters);
  return {static_cast<Mapping>(
              check_choice("coordinate_mapping", c.coordinate_mapping,
                           {"identity", "ball_to_cube_radial", "ball_to_cube_volume_preserving"})),
          static_cast<Interpolation>(check_choice("interpolation", c.interpolation,
                                                  {"linear", "linear_border", "nearest_neighbor"})),
          !c.window ? Window::None
                    : static_cast<Window>(check_choice(
                          "window", *c.window,
                          {"poly6", "spiky", "linear", "cosine", "cubic_spline", "wendland"}))};
}

namespace {

// Extents on the CPU cost no wait, so they are always checked.
void check_data(const Convolution& c) {
  if (c.check) {
    segments::check_lists_data(c.index.contiguous(), c.row_splits.contiguous(), c.features.size(0),
                               {}, c.spare);
    if (c.out_row_splits)
      segments::check_splits_data("out_row_splits", c.out_row_splits->contiguous(),
                                  c.out_positions.size(0));
  }
  if (c.extents.numel() == 0 ||
      !(c.extents.is_cpu() || (c.check && Launcher(c.extents.device()).can_wait())))
    return;
  const auto least = (c.extents.numel() == 1 ? c.extents : c.extents.min()).item<double>();
  TORCH_CHECK(least > 0, "extents must be positive, got ", least);
  if (c.features.scalar_type() == at::kDouble) return;
  using Limits = std::numeric_limits<float>;
  const bool may_exceed = c.extents.numel() > 1 && c.extents.scalar_type() == at::kDouble;
  const double most = may_exceed ? c.extents.nan_to_num(0, 0).max().item<double>() : least;
  TORCH_CHECK(least >= Limits::min() && (most <= Limits::max() || std::isinf(most)),
              "extents must be within the range of float32, got ", least < 1 ? least : most,
              ". Scale the positions, or use float64 features");
}

void check_wanted(const Convolution& c, size_t count) {
  TORCH_CHECK(c.wanted.size() == count, "wanted must hold ", count, " flags, got ",
              c.wanted.size());
}

void check_one_motion(const Convolution& c) {
  TORCH_CHECK(c.motions() < 2,
              "motion must have shape [E, 3, 3] for results by edge, got invalid shape [E, 6, 3]");
}

Operands operands_of(const Convolution& c) {
  return {c.grad.value_or(Tensor()), c.features, c.filters.flatten(0, 2)};
}

// For results by edge.
Tensors without_spare_room(const Convolution& c, Tensors results) {
  for (const Tensor& result : results) {
    if (c.spare && !result.is_meta()) segments::clear_spare_room(result, c.row_splits.contiguous());
  }
  return results;
}

Tensors convolve_op(const Convolution& c) {
  const FilterOptions options = check_convolution(c);
  check_wanted(c, 3);
  const c10::List<bool>& wanted = c.wanted;
  TORCH_CHECK(c.grad || !(wanted[kFeatures] || wanted[kFilters]),
              "grad must be given for a gradient, got None");
  const at::TensorOptions like = c.features.options();
  std::array<Tensor, 3> results;
  if (wanted[kGrad])
    results[kGrad] = at::empty_symint({c.out_positions.sym_size(0), c.filters.sym_size(4)}, like);
  if (wanted[kFeatures]) results[kFeatures] = at::empty_symint(c.features.sym_sizes(), like);
  if (wanted[kFilters]) results[kFilters] = at::empty_symint(c.filters.sym_sizes(), like);
  if (!c.features.is_meta()) {
    const NoAutocast no_autocast;
    check_data(c);
    const Launcher launcher(like.device());
    OwnedGeometry geometry(c, options, accumulation_type(c.features.scalar_type()));
    run_convolution(geometry, operands_of(c),
                    {results[kGrad], results[kFeatures],
                     wanted[kFilters] ? results[kFilters].flatten(0, 2) : Tensor()});
    // The GPU spoils only part of a broken row's patch: enough for that row, but not for all cells.
    if (c.spare && wanted[kFilters])
      segments::poison_if_incomplete(results[kFilters], c.row_splits.contiguous(), c.index.numel());
  }
  return defined_ones(results);
}

Tensors edge_gradients_op(const Convolution& c) {
  const FilterOptions options = check_convolution(c);
  check_wanted(c, 4);
  check_one_motion(c);
  const c10::List<bool>& wanted = c.wanted;
  TORCH_CHECK(c.grad, "grad must be given for a gradient, got None");
  const auto like = c.features.options().dtype(accumulation_type(c.features.scalar_type()));
  const c10::SymInt edges = c.index.sym_size(0);
  std::array<Tensor, 4> results;
  for (const EdgeGradient which : {kByPosition, kByExtents, kByOffset}) {
    if (wanted[which]) results[which] = at::empty_symint({edges, 3}, like);
  }
  if (wanted[kByWeights]) results[kByWeights] = at::empty_symint({edges}, like);
  if (!c.features.is_meta()) {
    const NoAutocast no_autocast;
    check_data(c);
    const Launcher launcher(like.device());
    OwnedGeometry geometry(c, options, accumulation_type(c.features.scalar_type()));
    run_edge_gradients(geometry, operands_of(c), results);
  }
  return without_spare_room(c, defined_ones(results));
}

Tensors windows_op(const Convolution& c) {
  const FilterOptions options = check_convolution(c);
  check_wanted(c, 3);
  check_one_motion(c);
  const auto like = c.features.options().dtype(at::kDouble);
  const c10::SymInt edges = c.index.sym_size(0);
  std::array<Tensor, 3> results;
  if (c.wanted[kWindow]) results[kWindow] = at::empty_symint({edges}, like);
  for (const WindowValue which : {kWindowByPosition, kWindowByExtents}) {
    if (c.wanted[which]) results[which] = at::empty_symint({edges, 3}, like);
  }
  if (!c.features.is_meta()) run_windows(c, options, results);
  return without_spare_room(c, defined_ones(results));
}

template <size_t kCount>
std::array<Tensor, kCount> call_for(const c10::OperatorHandle& op, Convolution& c,
                                    std::array<bool, kCount> wanted) {
  const c10::List<bool> list(wanted);
  c.wanted = list;
  return in_places<kCount>(boxed(op, std::move(c)).run(), list);
}

}  // namespace

std::array<Tensor, 3> call::convolve(Convolution c, std::array<bool, 3> wanted) {
  static const auto op = find_boxed_op("torch_ops::_convolve");
  return call_for(op, c, wanted);
}

std::array<Tensor, 4> call::edge_gradients(Convolution c, std::array<bool, 4> wanted) {
  static const auto op = find_boxed_op("torch_ops::_convolve_edge_gradients");
  return call_for(op, c, wanted);
}

std::array<Tensor, 3> call::windows(Convolution c, std::array<bool, 3> wanted) {
  static const auto op = find_boxed_op("torch_ops::_edge_windows");
  return call_for(op, c, wanted);
}

#define INTERNAL_SCHEMA(name, results)                                                          \
  name "(Tensor? grad, Tensor features, Tensor filters, Tensor inp_positions, "                 \
       "Tensor out_positions, Tensor extents, Tensor? offset, Tensor? weights, Tensor index, "  \
       "Tensor row_splits, str coordinate_mapping, str interpolation, str? window, "            \
       "bool align_corners, bool transposed, bool check, bool[" results                         \
       "] wanted, Tensor? period=None, Tensor? motion=None, Tensor? out_row_splits=None, bool " \
       "spare=False) -> Tensor[]"

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define(library, INTERNAL_SCHEMA("_convolve", "3"), Boxed<Convolution, convolve_op>{});
  define(library, INTERNAL_SCHEMA("_convolve_edge_gradients", "4"),
         Boxed<Convolution, edge_gradients_op>{});
  define(library, INTERNAL_SCHEMA("_edge_windows", "3"), Boxed<Convolution, windows_op>{});
}

}  // namespace torch_ops::continuous_conv
