#include "neighbors/ops.h"

#include <ATen/ops/empty.h>

#include <unistd.h>

#include "common/checks.h"
#include "common/registration.h"
#include "neighbors/kernels.h"
#include "neighbors/range.h"
#include "neighbors/space.h"
#include "segments/ops.h"

namespace torch_ops::neighbors {
namespace {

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
      check_dtype(radius, {at::kFloat, at::kDouble});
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
    const c10::SymInt splits = s.queries_row_splits->sym_size(0);
    TORCH_CHECK(
        splits.sym_eq(clouds + 1).expect_true(__FILE__, __LINE__),
        "queries_row_splits must have shape [", clouds + 1, "], got invalid shape [", splits,
        "]: the points are ", clouds, " clouds and the queries ", splits - 1,
        ". If the last clouds of one side are empty, pass num_clouds to batch_to_row_splits");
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
  std::array<int64_t, 5> faults;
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
  bool is_extreme = false;
  bool needs_float64 = false;
  launcher([&](const auto& context) {
    const Tree tree = build_tree(context, params);
    count_neighbors(context, counting_params(params), tree, splits);
    sum_counts(context, splits, rows);
    int64_t edges = params.k * params.queries.size;
    if (launcher.can_wait()) {
      const Status status = fetch(context, reinterpret_cast<const Status*>(splits + rows));
      edges = checked_edges(s, status);
      is_extreme = status.faults[4] != kNoFault;
    }
    needs_float64 = is_extreme && s.radius && radius_leaves_range(s);
    if (needs_float64) return;
    std::tie(index, distance) = new_edges(edges, s.points);
    const SearchResult result{splits, index.data_ptr<int32_t>(), distance.data_ptr()};
    if (s.radius) {
      list_within(context, params, tree, result);
    } else {
      list_nearest(context, params, tree, result);
    }
  });
  if (needs_float64) return search_in_float64(s);
  row_splits.resize_({rows + 1});
  if (!launcher.can_wait()) poison_overflow(distance, index);
  const ThreeTensors found{distance, index, row_splits};
  return is_extreme && !s.radius ? with_true_nearest(s, found) : found;
}

Tensors search_op(const Search& given) {
  const Metric metric = check_search(given);
  Search s = given;
  s.points = given.points.contiguous();
  s.queries = given.queries.is_same(given.points) ? s.points : given.queries.contiguous();
  s.points_row_splits = contiguous(given.points_row_splits);
  s.queries_row_splits = contiguous(given.queries_row_splits);
  s.period = contiguous(given.period);
  const auto [distance, index, row_splits] = run_search(s, metric);
  return {distance, index, row_splits};
}

// The size of a result depends on the data, which only a fake kernel written in Python can express.
// These public operators are composites so that tracing meets the same checks on its way there.
template <bool kAutocast, class Bound>
ThreeTensors public_search(const Tensor& points, const Tensor& queries, Bound bound,
                           std::string_view metric, bool ignore_query_point,
                           const OptionalTensor& points_row_splits,
                           const OptionalTensor& queries_row_splits, const OptionalTensor& period) {
  const NoAutocast no_autocast;
  Search s{points,
           queries,
           {},
           0,
           std::string(metric),
           ignore_query_point,
           points_row_splits,
           queries_row_splits,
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
  return call::search(s);
}

}  // namespace

ThreeTensors call::search(const Search& s) {
  static const auto op = find_boxed_op("torch_ops::_search");
  const Tensors results = boxed(op, s).run();
  return {results[0], results[1], results[2]};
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
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA})
    impl_for(library, "_search", key, Boxed<Search, search_op>{});
}

}  // namespace torch_ops::neighbors
