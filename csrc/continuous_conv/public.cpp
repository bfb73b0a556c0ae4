// continuous_conv and its transpose: from their options to one call of _convolve.
#include <ATen/TensorOperators.h>
#include <ATen/ops/diff.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include "common/checks.h"
#include "common/registration.h"
#include "continuous_conv/ops.h"
#include "neighbors/space.h"
#include "segments/ops.h"

namespace torch_ops::continuous_conv {
namespace {

// Each edge's value of its output point, or of its input point.
Tensor by_edge(const Convolution& c, const Tensor& values, bool of_output) {
  return of_output ? c.edges().of_rows(values) : c.edges().of_columns(values);
}

// Near the rim a window is tiny and steep, and float32 positions fix only its first digits in
// float32. A share of the sum of such windows is neither tiny nor steep, and so needs float64.
Tensor windows_of(const Convolution& c) {
  Convolution wide = c.bare_geometry();
  const auto options = c.features.options().dtype(at::kDouble);
  wide.features = at::empty_symint({c.features.sym_size(0), 0}, options);
  wide.filters = at::empty({1, 1, 1, 0, 0}, options);
  for (Tensor* real : {&wide.inp_positions, &wide.out_positions, &wide.extents})
    *real = real->to(at::kDouble);
  if (c.period) wide.period = c.period->to(at::kDouble);
  return call::windows(std::move(wide), {true, false, false})[kWindow];
}

// Each edge's weight and window, over their sum at the point on which the filter is centred.
Tensor shares_of(const Convolution& c, const at::TensorOptions& real) {
  const auto divisors = [&](const Tensor& sums) { return sums.masked_fill(sums.eq(0), 1); };
  const auto sum = [&](const Tensor& weights) {
    return c.transposed ? c.edges().sum_by_column(weights, c.features.sym_size(0))
                        : c.edges().sum_by_row(weights);
  };
  if (!c.weights && !c.window) {
    const Tensor counts = c.transposed ? sum(at::ones_symint(c.index.sym_sizes(), real))
                                       : at::diff(c.row_splits).to(real);
    return by_edge(c, divisors(counts).reciprocal(), !c.transposed);
  }
  // In float64 no sum of float32 weights overflows.
  Tensor weights = c.window ? windows_of(c) : c.weights.value_or(Tensor()).to(at::kDouble);
  if (c.window && c.weights) weights = weights * *c.weights;
  return (weights / by_edge(c, divisors(sum(weights)), !c.transposed)).to(real);
}

// A cloud of fewer dimensions lies in the plane z = 0, or on the x axis, with one cell across. The
// mappings keep it there, and the volume-preserving one then preserves areas.
void add_missing_axes(Convolution& c) {
  const int dimensions = neighbors::check_dimensions({"inp_positions", c.inp_positions}, "N");
  c.period = neighbors::full_period(
      c.period, dimensions, {"out_row_splits", c.out_row_splits}, {"features", c.features},
      c.has_wide_positions() ? at::kDouble : accumulation_type(c.features.scalar_type()));
  TORCH_CHECK(
      c.filters.dim() == dimensions + 2, "filters must have shape [",
      std::string_view("Kz, Ky, Kx, Cin, Cout").substr(4 * size_t(3 - dimensions)),
      "], got invalid shape ", c.filters.sym_sizes(), ": inp_positions are in ", dimensions,
      "D, and a filter has one axis for each dimension. For a layer, pass dimensions=", dimensions);
  if (dimensions == 3) return;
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
                          const OptionalTensor& period, const OptionalTensor& out_row_splits,
                          bool spare) {
  const NoAutocast no_autocast;
  const auto operand = [](const Tensor& tensor) {
    return kAutocast ? to_autocast_type(tensor) : tensor;
  };
  const auto geometry = [](const auto& tensor) { return kAutocast ? to_float32(tensor) : tensor; };
  Convolution c{.grad = {},
                .features = operand(features),
                .filters = operand(filters),
                .inp_positions = geometry(inp_positions),
                .out_positions = geometry(out_positions),
                .extents = geometry(extents),
                .offset = geometry(offset),
                .weights = geometry(neighbors_importance),
                .index = index,
                .row_splits = row_splits,
                .coordinate_mapping = std::string(coordinate_mapping),
                .interpolation = std::string(interpolation),
                .window = std::optional<std::string>(window),
                .align_corners = align_corners,
                .transposed = kTransposed,
                .check = check,
                .wanted = c10::List<bool>(),
                .period = period,
                .motion = {},
                .out_row_splits = out_row_splits,
                .spare = spare};
  add_missing_axes(c);
  check_convolution(c);
  check_real_vector(kTransposed ? "out_importance" : "inp_importance", geometry(importance),
                    (kTransposed ? out_positions : inp_positions).sym_size(0), c.features);

  // Everything that scales an edge goes into its weight, before any sum is rounded to 16 bits.
  c.weights = to_float32(c.weights);
  if (c.weights && normalize)
    c.weights = c.edges().cleared(*c.weights);  // or 0 / 0 is its gradient
  if (normalize) {
    c.weights =
        shares_of(c, c.features.options().dtype(accumulation_type(c.features.scalar_type())));
    c.window = std::nullopt;
  }
  if (importance) {
    const Tensor factors = by_edge(c, to_float32(*importance), kTransposed);
    c.weights = c.weights ? *c.weights * factors : factors;
  }
  return call::convolve(std::move(c), {true, false, false})[kGrad];
}

// Each edge's window, in float64.
Tensor window_op(const Tensor& points, const Tensor& queries, const Tensor& extents,
                 const Tensor& index, const Tensor& row_splits, std::string_view window,
                 const OptionalTensor& period, const OptionalTensor& queries_row_splits,
                 bool spare) {
  const NoAutocast no_autocast;
  const int dimensions = neighbors::check_dimensions({"inp_positions", points}, "N");
  std::vector<int64_t> cells(dimensions, 1);
  cells.insert(cells.end(), {0, 0});
  check_dtype({"inp_positions", points}, {at::kFloat, at::kDouble});
  check_real({"out_positions", queries}, points);
  check_real({"extents", extents}, points);
  const auto like = points.options();
  Convolution c;
  c.features = at::empty_symint({points.sym_size(0), 0}, like), c.filters = at::empty(cells, like);
  c.inp_positions = points, c.out_positions = queries, c.extents = extents;
  c.index = index, c.row_splits = row_splits, c.spare = spare;
  c.coordinate_mapping = "identity", c.interpolation = "linear", c.window = window;
  c.period = period, c.out_row_splits = queries_row_splits;
  add_missing_axes(c);
  return windows_of(c);
}

}  // namespace

#define PUBLIC_SCHEMA(name, importance)                                                            \
  name "(Tensor features, Tensor filters, Tensor inp_positions, Tensor out_positions, "            \
       "Tensor extents, Tensor index, Tensor row_splits, Tensor? offset=None, Tensor? " importance \
       "=None, Tensor? neighbors_importance=None, str coordinate_mapping='ball_to_cube_radial', "  \
       "str interpolation='linear', bool align_corners=True, bool normalize=False, "               \
       "str? window=None, bool check=True, Tensor? period=None, Tensor? out_row_splits=None, "     \
       "bool spare=False) -> Tensor"

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_composite(library, PUBLIC_SCHEMA("continuous_conv", "inp_importance"),
                   &public_convolution<false, false>);
  define_composite(library, PUBLIC_SCHEMA("continuous_conv_transpose", "out_importance"),
                   &public_convolution<true, false>);
  define_composite(
      library,
      "_window(Tensor points, Tensor queries, Tensor extents, Tensor index, Tensor row_splits, "
      "str window, Tensor? period, Tensor? queries_row_splits, bool spare) -> Tensor",
      &window_op);
  impl_autocast(library, "continuous_conv", &public_convolution<false, true>);
  impl_autocast(library, "continuous_conv_transpose", &public_convolution<true, true>);
}

}  // namespace torch_ops::continuous_conv
