#include "neighbors/range.h"

#include <ATen/ops/where.h>

#include "neighbors/space.h"
#include "segments/ops.h"

namespace torch_ops::neighbors {
namespace {

double least_normal(const Tensor& like) {
  return like.scalar_type() == at::kFloat ? std::numeric_limits<float>::min()
                                          : std::numeric_limits<double>::min();
}

}  // namespace

Tensor radius_leaves_range(const Search& s) {
  const Tensor given = s.radius.value_or(Tensor());
  const Tensor radius = given.to(s.points.scalar_type());
  if (s.metric != "L2") return radius.isinf().logical_and(given.isfinite()).any();
  const Tensor limit = radius.square();
  // float64 has no fallback, and so keeps a radius of 0, the usual way to find duplicates.
  const Tensor matters = radius.scalar_type() == at::kFloat
                             ? given.isfinite()
                             : given.isfinite().logical_and(given.ne(0));
  return limit.isinf().logical_or(limit.lt(least_normal(limit))).logical_and(matters).any();
}

ThreeTensors search_in_float64(const Search& s) {
  TORCH_CHECK(s.points.scalar_type() == at::kFloat,
              "the distances between points and queries must lie within the range of float64, but "
              "their squares "
              "or sums leave it. Scale the positions, and the radius with them");
  Search wide = s;
  wide.points = s.points.to(at::kDouble);
  wide.queries = s.queries.to(at::kDouble);
  if (s.period) wide.period = s.period->to(at::kDouble);
  const auto [distance, index, row_splits] = call::search(wide);
  return {distance.to(at::kFloat), index, row_splits};
}

ThreeTensors with_true_nearest(const Search& s, const ThreeTensors& found) {
  const auto& [distance, index, row_splits] = found;
  const segments::Edges edges = segments::edges_of(index, row_splits, s.capacity.has_value());
  Tensor is_lost = distance.isinf();
  if (s.metric == "L2") {
    const Tensor differs = differences(edges, s.points, s.queries).ne(0).any(1);
    is_lost.logical_or_(distance.lt(least_normal(distance)).logical_and(differs));
  }
  // Images of one point in a periodic box differ, and rightly are at a distance of 0.
  if (s.period && s.points.scalar_type() == at::kDouble) is_lost.logical_and_(distance.ne(0));
  if (!is_lost.any().item<bool>()) return found;

  // A radius can give float64 rows of other lengths.
  if (s.radius) return search_in_float64(s);
  const Tensor is_replaced = edges.of_rows(edges.sum_by_row(is_lost.to(at::kInt))).gt(0);
  const ThreeTensors wide = search_in_float64(s);
  return {at::where(is_replaced, std::get<0>(wide), distance),
          at::where(is_replaced, std::get<1>(wide), index), row_splits};
}

void poison_overflow(const Tensor& distance, const Tensor& index) {
  const Tensor is_lost = distance.isinf();
  index.masked_fill_(is_lost, poison<int32_t>());
  distance.masked_fill_(is_lost, poison<double>());
}

}  // namespace torch_ops::neighbors
