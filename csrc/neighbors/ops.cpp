#include "neighbors/ops.h"

#include "common/checks.h"
#include "common/registration.h"
#include "neighbors/space.h"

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

  TORCH_CHECK(s.max_neighbors.value_or(0) >= 0, "max_neighbors must be at least 0, got ",
              s.max_neighbors.value_or(0));
  if (s.capacity) {
    TORCH_CHECK(s.radius, "capacity must be None without a radius, got ", *s.capacity);
    TORCH_CHECK(s.capacity->sym_ge(0).expect_true(__FILE__, __LINE__),
                "capacity must be at least 0, got ", *s.capacity);
  }
  TORCH_CHECK(
      !s.exclude_self ||
          s.queries.sym_size(0).sym_eq(s.points.sym_size(0)).expect_true(__FILE__, __LINE__),
      "exclude_self must have as many queries as points, since it drops the edge from point i "
      "to query i, got ",
      s.queries.sym_size(0), " and ", s.points.sym_size(0),
      ". ignore_query_point drops points by their coordinates");

  if (s.period) {
    check_period(*s.period, 3, {"queries_row_splits", s.queries_row_splits}, points);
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
template <class Arguments, bool kAutocast>
Tensors public_search(const Arguments& given) {
  const NoAutocast no_autocast;
  Search s = given.s;
  const bool searches_itself = s.queries.is_same(s.points);
  if (kAutocast) {
    s.points = to_float32(s.points);
    s.queries = searches_itself ? s.points : to_float32(s.queries);
    s.radius = to_float32(s.radius);
  }
  const int dimensions = check_dimensions({"points", s.points}, "N");
  check_shape({"queries", s.queries}, {"M", dimensions});
  s.points = with_three_axes(s.points);
  s.queries = searches_itself ? s.points : with_three_axes(s.queries);
  s.period = full_period(s.period, dimensions, {"queries_row_splits", s.queries_row_splits},
                         {"points", s.points}, s.points.scalar_type());
  check_search(s);
  const auto [distance, index, row_splits] = call::search(s);
  return {distance, index, row_splits};
}

// Each has its own part of the arguments.
struct RadiusSearch {
  Search s;

  auto fields() {
    return std::tie(s.points, s.queries, s.radius, s.metric, s.ignore_query_point,
                    s.points_row_splits, s.queries_row_splits, s.period, s.max_neighbors, s.sort,
                    s.exclude_self, s.capacity);
  }
};

struct KnnSearch {
  Search s;

  auto fields() {
    return std::tie(s.points, s.queries, s.k, s.metric, s.ignore_query_point, s.points_row_splits,
                    s.queries_row_splits, s.period, s.exclude_self);
  }
};

template <class Arguments>
void define_search(torch::Library& library, const char* name, const char* schema) {
  define_composite(library, schema, Boxed<Arguments, public_search<Arguments, false>>{});
  impl_autocast(library, name, Boxed<Arguments, public_search<Arguments, true>>{});
}

}  // namespace

ThreeTensors call::search(const Search& s) {
  static const auto op = find_boxed_op("torch_ops::_search");
  const Tensors results = boxed(op, s).run();
  return {results[0], results[1], results[2]};
}

#define SEARCH_SCHEMA(name, bound, more)                                           \
  name "(Tensor points, Tensor queries, " bound                                    \
       ", str metric='L2', bool ignore_query_point=False, "                        \
       "Tensor? points_row_splits=None, Tensor? queries_row_splits=None, Tensor? " \
       "period=None, " more ") -> (Tensor distance, Tensor index, Tensor row_splits)"
#define RADIUS_OPTIONS \
  "int? max_neighbors=None, bool sort=False, bool exclude_self=False, SymInt? capacity=None"

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_search<RadiusSearch>(library, "radius_search",
                              SEARCH_SCHEMA("radius_search", "Tensor radius", RADIUS_OPTIONS));
  define_search<KnnSearch>(library, "knn_search",
                           SEARCH_SCHEMA("knn_search", "int k", "bool exclude_self=False"));
  declare(library, SEARCH_SCHEMA("_search", "Tensor? radius, int k", RADIUS_OPTIONS));
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA})
    impl_for(library, "_search", key, Boxed<Search, search_op>{});
}

}  // namespace torch_ops::neighbors
