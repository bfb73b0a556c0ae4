#include "continuous_conv/ops.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/diff.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include "common/checks.h"
#include "common/registration.h"
#include "continuous_conv/stages.h"
#include "neighbors/space.h"
#include "segments/ops.h"

namespace torch_ops::continuous_conv {
namespace {

// These keep a filter's cells, and its channels with their padding, within int32.
constexpr int64_t kMaxFilterSize = 1024;
constexpr int64_t kMaxChannels = 1 << 30;

// A position, extent or importance: of the features' type, or float32 beside 16-bit features.
void check_real(Arg arg, const Tensor& features) {
  const at::ScalarType type = features.scalar_type();
  if (accumulation_type(type) == type) {
    check_dtype(arg, type);
  } else {
    check_dtype(arg, {at::kFloat, type});
  }
  check_device(arg, {"features", features});
}

void check_vector(const char* name, const OptionalTensor& vector, const c10::SymInt& size,
                  const Tensor& features) {
  if (!vector) return;
  check_shape({name, *vector}, {size});
  check_real({name, *vector}, features);
}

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

FilterOptions check_convolution(const Convolution& c) {
  const Arg features{"features", c.features};
  const Arg filters{"filters", c.filters};
  check_dtype(features, kFloatTypes);
  check_shape(filters, {"Kz", "Ky", "Kx", "Cin", "Cout"});
  check_dtype(filters, c.features.scalar_type());
  check_device(filters, features);
  for (int axis = 0; axis < 5; ++axis) {
    const int64_t size = c.filters.sym_size(axis).maybe_as_int().value_or(1);
    TORCH_CHECK(axis < 3 ? 1 <= size && size <= kMaxFilterSize : size <= kMaxChannels,
                "filters must have from 1 to ", kMaxFilterSize,
                " cells along each axis and at most ", kMaxChannels,
                " channels, got invalid shape ", c.filters.sym_sizes());
  }
  check_shape(features, {"N", c.filters.sym_size(3)});
  check_point_count("features", c.features.sym_size(0));

  check_shape({"inp_positions", c.inp_positions}, {c.features.sym_size(0), 3});
  check_real({"inp_positions", c.inp_positions}, c.features);
  check_shape({"out_positions", c.out_positions}, {"M", 3});
  check_real({"out_positions", c.out_positions}, c.features);
  const c10::SymInt outputs = c.out_positions.sym_size(0);
  check_index({"neighbors.index", c.index}, features);
  check_row_splits({"neighbors.row_splits", c.row_splits}, features);
  check_shape({"neighbors.row_splits", c.row_splits}, {outputs + 1});

  check_extents(c);
  check_vector("offset", c.offset, 3, c.features);
  check_vector("period", c.period, 3, c.features);
  check_vector("neighbors_importance", c.weights, c.index.sym_size(0), c.features);
  if (c.grad) {
    check_shape({"grad", *c.grad}, {outputs, c.filters.sym_size(4)});
    check_dtype({"grad", *c.grad}, c.features.scalar_type());
    check_device({"grad", *c.grad}, features);
  }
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

// Extents on the CPU cost no wait, so they are always checked.
void check_data(const Convolution& c) {
  if (c.check)
    segments::check_lists_data(c.index.contiguous(), c.row_splits.contiguous(), c.features.size(0));
  if (c.extents.numel() == 0 ||
      !(c.extents.is_cpu() || (c.check && Launcher(c.extents.device()).can_wait())))
    return;
  const auto least = (c.extents.numel() == 1 ? c.extents : c.extents.min()).item<double>();
  TORCH_CHECK(least > 0, "extents must be positive, got ", least);
}

template <size_t kCount>
std::vector<Tensor> defined_ones(const std::array<Tensor, kCount>& tensors) {
  std::vector<Tensor> defined;
  std::copy_if(tensors.begin(), tensors.end(), std::back_inserter(defined),
               [](const Tensor& tensor) { return tensor.defined(); });
  return defined;
}

std::vector<Tensor> convolve_op(const Convolution& c, Operands wanted) {
  const FilterOptions options = check_convolution(c);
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
    run_convolution(c, options, results);
  }
  return defined_ones(results);
}

std::vector<Tensor> edge_gradients_op(const Convolution& c, EdgeGradients wanted) {
  const FilterOptions options = check_convolution(c);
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
    run_edge_gradients(c, options, results);
  }
  return defined_ones(results);
}

// What `normalize` divides by, for each output point, or each input point of the transpose.
Tensor normalisers(const Convolution& c, const at::TensorOptions& real) {
  const c10::SymInt inputs = c.features.sym_size(0);
  Tensor sums;
  if (c.window) {
    // The sum of importance times window is a convolution of ones.
    Convolution ones = c;
    ones.grad = at::ones_symint({c.out_positions.sym_size(0), 1}, real);
    ones.features = at::ones_symint({inputs, 1}, real);
    ones.filters = at::ones({1, 1, 1, 1, 1}, real);
    ones.inp_positions = to_float32(c.inp_positions);
    ones.out_positions = to_float32(c.out_positions);
    ones.extents = to_float32(c.extents);
    ones.offset = std::nullopt;
    ones.coordinate_mapping = "identity";
    ones.interpolation = "linear";
    sums = call::convolve(ones, {!c.transposed, c.transposed, false})[0].squeeze(1);
  } else if (c.transposed) {
    sums = segments::call::scatter_sum(
        c.weights ? *c.weights : at::ones_symint(c.index.sym_sizes(), real), c.index, inputs);
  } else {
    sums = c.weights ? segments::call::segment_sum(*c.weights, c.row_splits)
                     : at::diff(c.row_splits).to(real);
  }
  return sums.masked_fill(sums.eq(0), 1);
}

// A cloud of fewer dimensions lies in the plane z = 0, or on the x axis, with one cell across. The
// mappings keep it there, and the volume-preserving one then preserves areas.
void add_missing_axes(Convolution& c) {
  const int dimensions = neighbors::check_dimensions({"inp_positions", c.inp_positions}, "N");
  c.period = neighbors::full_period(c.period, dimensions, {"features", c.features},
                                    accumulation_type(c.features.scalar_type()));
  if (dimensions == 3) return;
  if (dimensions == 2) check_shape({"filters", c.filters}, {"Ky", "Kx", "Cin", "Cout"});
  if (dimensions == 1) check_shape({"filters", c.filters}, {"Kx", "Cin", "Cout"});
  while (c.filters.dim() < 5) c.filters = c.filters.unsqueeze(0);
  check_shape({"out_positions", c.out_positions}, {"M", dimensions});
  c.inp_positions = neighbors::with_three_axes(c.inp_positions);
  c.out_positions = neighbors::with_three_axes(c.out_positions);
  if (c.extents.dim() == 2 && c.extents.sym_size(1) != 1) {
    check_shape({"extents", c.extents}, {"P", dimensions});
    c.extents = neighbors::with_three_axes(c.extents, 1);
  }
  if (c.offset) {
    check_shape({"offset", *c.offset}, {dimensions});
    c.offset = neighbors::with_three_axes(*c.offset);
  }
}

// Both public operators. `importance` belongs to the input points, or to the transpose's output
// points.
template <bool kTransposed, bool kAutocast>
Tensor public_convolution(const Tensor& features, const Tensor& filters,
                          const Tensor& inp_positions, const Tensor& out_positions,
                          const Tensor& extents, const Tensor& index, const Tensor& row_splits,
                          const OptionalTensor& offset, const OptionalTensor& importance,
                          const OptionalTensor& neighbors_importance,
                          std::string_view coordinate_mapping, std::string_view interpolation,
                          bool align_corners, bool normalize,
                          std::optional<std::string_view> window, bool check,
                          const OptionalTensor& period) {
  const NoAutocast no_autocast;
  const auto operand = [](const Tensor& tensor) {
    return kAutocast ? to_autocast_type(tensor) : tensor;
  };
  const auto geometry = [](const auto& tensor) { return kAutocast ? to_float32(tensor) : tensor; };
  Convolution c{std::nullopt,
                operand(features),
                operand(filters),
                geometry(inp_positions),
                geometry(out_positions),
                geometry(extents),
                geometry(offset),
                geometry(neighbors_importance),
                index,
                row_splits,
                coordinate_mapping,
                interpolation,
                window,
                align_corners,
                kTransposed,
                check,
                period};
  add_missing_axes(c);
  check_convolution(c);
  check_vector(kTransposed ? "out_importance" : "inp_importance", geometry(importance),
               (kTransposed ? out_positions : inp_positions).sym_size(0), c.features);

  // Everything that scales an edge goes into its weight, before any sum is rounded to 16 bits.
  c.weights = to_float32(c.weights);
  const auto by_row = [&](const Tensor& rows) {
    return segments::call::segment_expand(rows, row_splits, index.sym_size(0));
  };
  if (normalize) {
    const Tensor sums =
        normalisers(c, c.features.options().dtype(accumulation_type(c.features.scalar_type())));
    const Tensor divisors = kTransposed ? segments::call::gather(sums, index) : by_row(sums);
    c.weights = c.weights ? *c.weights / divisors : divisors.reciprocal();
  }
  if (importance) {
    const Tensor factors = kTransposed ? by_row(to_float32(*importance))
                                       : segments::call::gather(to_float32(*importance), index);
    c.weights = c.weights ? *c.weights * factors : factors;
  }
  return call::convolve(c, {true, false, false})[0];
}

template <auto kKernel, class Wanted>
std::vector<Tensor> call_flat(const char* name, const Convolution& c, Wanted wanted) {
  static const auto op = find_op<decltype(with_flat_arguments<kKernel, Wanted>)>(name);
  return op.call(c.grad, c.features, c.filters, c.inp_positions, c.out_positions, c.extents,
                 c.offset, c.weights, c.index, c.row_splits, c.coordinate_mapping, c.interpolation,
                 c.window, c.align_corners, c.transposed, c.check, wanted, c.period);
}

}  // namespace

std::vector<Tensor> call::convolve(const Convolution& c, Operands wanted) {
  return call_flat<convolve_op>("torch_ops::_convolve", c, wanted);
}

std::vector<Tensor> call::convolve_edge_gradients(const Convolution& c, EdgeGradients wanted) {
  return call_flat<edge_gradients_op>("torch_ops::_convolve_edge_gradients", c, wanted);
}

#define PUBLIC_SCHEMA(name, importance)                                                            \
  name "(Tensor features, Tensor filters, Tensor inp_positions, Tensor out_positions, "            \
       "Tensor extents, Tensor index, Tensor row_splits, Tensor? offset=None, Tensor? " importance \
       "=None, Tensor? neighbors_importance=None, str coordinate_mapping='ball_to_cube_radial', "  \
       "str interpolation='linear', bool align_corners=True, bool normalize=False, "               \
       "str? window=None, bool check=True, Tensor? period=None) -> Tensor"

#define INTERNAL_SCHEMA(name, results)                                                         \
  name "(Tensor? grad, Tensor features, Tensor filters, Tensor inp_positions, "                \
       "Tensor out_positions, Tensor extents, Tensor? offset, Tensor? weights, Tensor index, " \
       "Tensor row_splits, str coordinate_mapping, str interpolation, str? window, "           \
       "bool align_corners, bool transposed, bool check, bool[" results                        \
       "] wanted, Tensor? period=None) -> Tensor[]"

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_composite(library, PUBLIC_SCHEMA("continuous_conv", "inp_importance"),
                   &public_convolution<false, false>);
  define_composite(library, PUBLIC_SCHEMA("continuous_conv_transpose", "out_importance"),
                   &public_convolution<true, false>);
  impl_autocast(library, "continuous_conv", &public_convolution<false, true>);
  impl_autocast(library, "continuous_conv_transpose", &public_convolution<true, true>);

  define(library, INTERNAL_SCHEMA("_convolve", "3"), &with_flat_arguments<convolve_op, Operands>);
  define(library, INTERNAL_SCHEMA("_convolve_edge_gradients", "4"),
         &with_flat_arguments<edge_gradients_op, EdgeGradients>);
}

}  // namespace torch_ops::continuous_conv
