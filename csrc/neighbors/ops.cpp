#include "neighbors/ops.h"

#include <ATen/ops/empty.h>

#include <unistd.h>

#include "common/checks.h"
#include "common/registration.h"
#include "neighbors/cache.h"
#include "neighbors/kernels.h"
#include "neighbors/space.h"

namespace torch_ops::neighbors {
namespace {

struct Search {
  Tensor points;
  Tensor queries;
  OptionalTensor radius;
  int64_t k;
  std::string_view metric;
  bool ignore_query_point;
  OptionalTensor points_row_splits;
  OptionalTensor queries_row_splits;
  OptionalTensor period;
};

Metric check_search(const Search& s) {
  const Arg points{"points", s.points};
  const Arg queries{"queries", s.queries};
  check_shape(points, {"N", 3});
  check_dtype(points, {at::kFloat, at::kDouble});
  check_point_count("points", s.points.sym_size(0));
  check_shape(queries, {"M", 3});
  check_dtype(queries, s.points.scalar_type());
  check_device(queries, points);
  check_point_count("queries", s.queries.sym_size(0));

  if (s.radius) {
    const Arg radius{"radius", *s.radius};
    if (!is_number(*s.radius)) check_device(radius, points);
    if (s.radius->dim() == 0) {
      check_dtype(radius, {at::kFloat, at::kDouble, at::kInt, at::kLong});
    } else {
      check_dtype(radius, s.points.scalar_type());
      if (s.radius->dim() > 1 || s.radius->sym_size(0) != 1)
        check_shape(radius, {s.queries.sym_size(0)});
    }
  } else {
    TORCH_CHECK(s.k >= 0, "k must be at least 0, got ", s.k);
  }

  if (s.period) {
    check_shape({"period", *s.period}, {3});
    check_dtype({"period", *s.period}, s.points.scalar_type());
    check_device({"period", *s.period}, points);
  }

  TORCH_CHECK(s.points_row_splits.has_value() == s.queries_row_splits.has_value(),
              "points_row_splits and queries_row_splits must be given together, got only ",
              s.points_row_splits ? "points_row_splits" : "queries_row_splits");
  if (s.points_row_splits) {
    const c10::SymInt clouds =
        check_row_splits({"points_row_splits", *s.points_row_splits}, points);
    check_row_splits({"queries_row_splits", *s.queries_row_splits}, points);
    check_shape({"queries_row_splits", *s.queries_row_splits}, {clouds + 1});
  }
  return static_cast<Metric>(check_choice("metric", s.metric, {"L1", "L2", "Linf"}));
}

Clouds clouds_of(const char* name, const Tensor& positions, const OptionalTensor& row_splits) {
  if (!row_splits) return {positions.const_data_ptr(), positions.size(0), {}, 1};
  segments::check_splits_data(name, *row_splits, positions.size(0));
  return {positions.const_data_ptr(), positions.size(0), indices_of(*row_splits),
          row_splits->numel() - 1};
}

// The number of edges and the faults lie side by side, so the host waits and copies once.
struct Status {
  int64_t edges;
  std::array<int64_t, 4> faults;
};

// Raises on bad input, and returns the number of edges.
int64_t checked_edges(const Search& s, const Status& status) {
  const auto& values = status.faults;
  const auto check_finite = [](const char* name, const Tensor& positions, int64_t row) {
    if (row == kNoFault) return;
    const auto at = [&](int axis) { return positions[row][axis].item<double>(); };
    TORCH_CHECK(false, name, " must be finite, but ", name, "[", row, "] is (", at(0), ", ", at(1),
                ", ", at(2), ")");
  };
  check_finite("points", s.points, values[0]);
  check_finite("queries", s.queries, values[1]);
  const Tensor period = s.period.value_or(Tensor());
  TORCH_CHECK(values[3] == kNoFault, "period must be positive, or 0 for an open axis, but period[",
              values[3], "] is ", period[values[3]].item<double>());
  if (values[2] != kNoFault) {
    const auto radius = s.radius.value_or(Tensor()).flatten()[values[2]].item<double>();
    TORCH_CHECK(radius >= 0, "radius must be at least 0, but radius[", values[2], "] is ", radius);
    TORCH_CHECK(false, "radius must be less than half the period, ",
                period.index({period.gt(0)}).min().item<double>(), ", got ", radius);
  }
  return status.edges;
}

std::pair<Tensor, Tensor> new_edges(int64_t edges, const Tensor& points) {
  const double bytes = static_cast<double>(edges) * static_cast<double>(4 + points.element_size());
  const auto message = [&] {
    return c10::str("the search finds ", edges, " edges, and their ", bytes / 1e9,
                    " GB do not fit in the memory of ", points.device(),
                    ". Use a smaller radius or k, or fewer queries at a time");
  };
  // Linux may grant more than it has, and end the process once the pages are written.
  const auto installed = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  TORCH_CHECK_WITH(OutOfMemoryError, !points.is_cpu() || bytes < installed, message());
  try {
    return {at::empty({edges}, points.options().dtype(at::kInt)),
            at::empty({edges}, points.options())};
  } catch (const c10::Error&) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, message());
  }
}

// A row of the k nearest is as long as k, or as the cloud less the points that are ignored. Those
// are the points within a Linf radius of 0, and a radius of -1 holds none.
SearchParams counting_params(SearchParams params) {
  if (params.k < 0) return params;
  params.metric = Metric::Linf;
  params.radius = params.ignore_query_point ? 0 : -1;
  params.ignore_query_point = false;
  return params;
}

ThreeTensors run_search(const Search& s, Metric metric) {
  Launcher launcher(s.points.device());
  const bool size_is_known = !s.radius && !s.ignore_query_point && !s.points_row_splits;
  TORCH_CHECK(size_is_known || launcher.can_wait(),
              "the size of this search's result depends on the data, so it cannot be captured in a "
              "CUDA graph: search outside the graph");

  const int64_t rows = s.queries.size(0);
  const Tensor row_splits =
      new_faults(rows + int64_t{sizeof(Status) / sizeof(int64_t)}, s.points.device());
  auto* splits = row_splits.data_ptr<int64_t>();
  SearchParams params{.dtype = dtype_of(s.points),
                      .metric = metric,
                      .ignore_query_point = s.ignore_query_point,
                      .points = clouds_of("points_row_splits", s.points, s.points_row_splits),
                      .queries = clouds_of("queries_row_splits", s.queries, s.queries_row_splits),
                      .k = s.radius ? -1 : std::min(s.k, s.points.size(0)),
                      .radius = 0,
                      .radii = nullptr,
                      .radii_stride = 0,
                      .period = data_or_null(s.period),
                      .faults = splits + rows + 1};
  Tensor radii;
  if (s.radius && is_number(*s.radius)) {
    params.radius = s.radius->item<double>();
    TORCH_CHECK(params.radius >= 0, "radius must be at least 0, got ", params.radius);
  } else if (s.radius) {
    radii = s.radius->to(s.points.scalar_type()).contiguous();
    params.radii = radii.const_data_ptr();
    params.radii_stride = radii.numel() > 1 ? 1 : 0;
  }

  Tensor index;
  Tensor distance;
  launcher([&](const auto& context) {
    const Tree tree = build_tree(context, params);
    count_neighbors(context, counting_params(params), tree, splits);
    sum_counts(context, splits, rows);
    const int64_t edges =
        launcher.can_wait()
            ? checked_edges(s, fetch(context, reinterpret_cast<const Status*>(splits + rows)))
            : params.k * params.queries.size;
    std::tie(index, distance) = new_edges(edges, s.points);
    const SearchResult result{splits, index.data_ptr<int32_t>(), distance.data_ptr()};
    if (s.radius) {
      list_within(context, params, tree, result);
    } else {
      list_nearest(context, params, tree, result);
    }
  });
  row_splits.resize_({rows + 1});
  own_lists(index, row_splits);
  return {distance, index, row_splits};
}

ThreeTensors search_op(const Tensor& points, const Tensor& queries, const OptionalTensor& radius,
                       int64_t k, std::string_view metric, bool ignore_query_point,
                       const OptionalTensor& points_row_splits,
                       const OptionalTensor& queries_row_splits, const OptionalTensor& period) {
  Search s{
      points, queries, radius, k, metric, ignore_query_point, points_row_splits, queries_row_splits,
      period};
  const Metric checked_metric = check_search(s);
  s.points = points.contiguous();
  s.queries = queries.is_same(points) ? s.points : queries.contiguous();
  s.points_row_splits = contiguous(points_row_splits);
  s.queries_row_splits = contiguous(queries_row_splits);
  s.period = contiguous(period);
  return run_search(s, checked_metric);
}

// The size of a result depends on the data, which only a fake kernel written in Python can express.
// These public operators are composites so that tracing meets the same checks on its way there.
template <bool kAutocast, class Bound>
ThreeTensors public_search(const Tensor& points, const Tensor& queries, Bound bound,
                           std::string_view metric, bool ignore_query_point,
                           const OptionalTensor& points_row_splits,
                           const OptionalTensor& queries_row_splits, const OptionalTensor& period) {
  const NoAutocast no_autocast;
  Search s{
      points, queries, {}, 0, metric, ignore_query_point, points_row_splits, queries_row_splits,
      period};
  if constexpr (std::is_same_v<Bound, int64_t>) {
    s.k = bound;
  } else {
    s.radius = bound;
  }
  if (kAutocast) {
    s.points = to_float32(points);
    s.queries = to_float32(queries);
    s.radius = to_float32(s.radius);
  }
  const int dimensions = check_dimensions({"points", points}, "N");
  check_shape({"queries", queries}, {"M", dimensions});
  s.points = with_three_axes(s.points);
  s.queries = queries.is_same(points) ? s.points : with_three_axes(s.queries);
  s.period = full_period(period, dimensions, {"points", points}, s.points.scalar_type());
  check_search(s);
  return call::search(s.points, s.queries, s.radius, s.k, metric, ignore_query_point,
                      points_row_splits, queries_row_splits, s.period);
}

void check_lists(const Tensor& index, const Tensor& row_splits, const c10::SymInt& num_points) {
  check_index({"index", index}, {"index", index});
  check_row_splits({"row_splits", row_splits}, {"index", index});
  check_point_count("num_points", num_points);
}

// Checked copies of a user's lists, which later changes to the originals cannot reach.
std::tuple<Tensor, Tensor> neighbors_from_lists_op(const Tensor& index, const Tensor& row_splits,
                                                   c10::SymInt num_points) {
  check_lists(index, row_splits, num_points);
  const Tensor own_index = at::empty_symint(index.sym_sizes(), index.options().dtype(at::kInt));
  const Tensor own_splits =
      at::empty_symint(row_splits.sym_sizes(), index.options().dtype(at::kLong));
  if (index.is_meta()) return {own_index, own_splits};

  segments::check_lists_data(index.contiguous(), row_splits.contiguous(), num_points.expect_int());
  // Under graph capture nothing was checked, and a bad index must not wrap into range.
  own_index.copy_(index.scalar_type() == at::kLong ? index.clamp(-1, kMaxPoints) : index);
  own_splits.copy_(row_splits);
  own_lists(own_index, own_splits);
  return {own_index, own_splits};
}

// Returns the index and row splits of the reversed edges, and the old position of each.
ThreeTensors invert_neighbors_op(const Tensor& index, const Tensor& row_splits,
                                 c10::SymInt num_points, bool check) {
  check_lists(index, row_splits, num_points);
  if (index.is_meta()) {
    const auto options = index.options().dtype(at::kLong);
    return {at::empty_symint(index.sym_sizes(), options.dtype(at::kInt)),
            at::empty_symint({num_points + 1}, options),
            at::empty_symint(index.sym_sizes(), options)};
  }
  const Tensor columns = index.contiguous();
  const Tensor splits = row_splits.contiguous();
  if (check) segments::check_lists_data(columns, splits, num_points.expect_int());
  const segments::InvertedLists inverse =
      segments::invert_lists(columns, splits, num_points.expect_int());
  own_lists(inverse.index, inverse.row_splits);
  return {inverse.index, inverse.row_splits, inverse.edges};
}

}  // namespace

ThreeTensors call::search(const Tensor& points, const Tensor& queries, const OptionalTensor& radius,
                          int64_t k, std::string_view metric, bool ignore_query_point,
                          const OptionalTensor& points_row_splits,
                          const OptionalTensor& queries_row_splits, const OptionalTensor& period) {
  static const auto op = find_op<decltype(search)>("torch_ops::_search");
  return op.call(points, queries, radius, k, metric, ignore_query_point, points_row_splits,
                 queries_row_splits, period);
}

#define SEARCH_OPTIONS_AND_RESULT                                                             \
  "str metric='L2', bool ignore_query_point=False, Tensor? points_row_splits=None, "          \
  "Tensor? queries_row_splits=None, Tensor? period=None) -> (Tensor distance, Tensor index, " \
  "Tensor row_splits)"

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_composite(
      library,
      "radius_search(Tensor points, Tensor queries, Tensor radius, " SEARCH_OPTIONS_AND_RESULT,
      &public_search<false, const Tensor&>);
  define_composite(library,
                   "knn_search(Tensor points, Tensor queries, int k, " SEARCH_OPTIONS_AND_RESULT,
                   &public_search<false, int64_t>);
  impl_autocast(library, "radius_search", &public_search<true, const Tensor&>);
  impl_autocast(library, "knn_search", &public_search<true, int64_t>);

  declare(
      library,
      "_search(Tensor points, Tensor queries, Tensor? radius, int k, " SEARCH_OPTIONS_AND_RESULT);
  library.impl("_search", torch::dispatch(c10::DispatchKey::CPU, &search_op));
  library.impl("_search", torch::dispatch(c10::DispatchKey::CUDA, &search_op));

  define(library,
         "neighbors_from_lists(Tensor index, Tensor row_splits, SymInt num_points) -> (Tensor "
         "index, Tensor row_splits)",
         &neighbors_from_lists_op);
  define(library,
         "invert_neighbors(Tensor index, Tensor row_splits, SymInt num_points, bool check=True) "
         "-> (Tensor index, Tensor row_splits, Tensor edges)",
         &invert_neighbors_op);
}

}  // namespace torch_ops::neighbors
