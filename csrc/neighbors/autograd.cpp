// The derivatives of the distances. The radius picks the edges, but moves no distance.
#include "common/autograd.h"

#include <ATen/ops/zeros_like.h>

#include "neighbors/space.h"
#include "segments/ops.h"

namespace torch_ops::neighbors {
namespace {

// The derivative of each edge's distance by its displacement, [E, 3]. At a kink it follows
// torch.abs and torch.amax: 0 at 0, and equal shares for ties.
Tensor distance_slope(const Tensor& displacement, std::string_view metric) {
  if (metric == "L2") return 2 * displacement;
  if (metric == "L1") return displacement.sign();
  const Tensor size = displacement.detach().abs();
  const Tensor largest = size.eq(size.amax(1, true));
  return displacement.sign() * largest / largest.sum(1, true);
}

struct Slopes {
  segments::Edges edges;
  Tensor by_displacement;
  std::optional<Boxes> boxes;
  Tensor crossed;  // undefined without a period

  Slopes(const Call& search, const Tensors& results)
      : edges(segments::edges_of(results[1], results[2], !search["capacity"].isNone())) {
    Tensor displacement = differences(edges, search.tensor("points"), search.tensor("queries"));
    if (const Tensor period = search.tensor("period"); period.defined()) {
      boxes.emplace(edges, period, search["queries_row_splits"].toOptional<Tensor>());
      crossed = boxes->crossed(displacement);
      displacement = boxes->nearest_image(displacement, crossed);
    }
    by_displacement = distance_slope(displacement, search["metric"].toStringView());
  }
};

void search_backward(Backward& b) {
  const Slopes slopes(b, b.results);
  const Tensor pull = b.grads[0].unsqueeze(1) * slopes.by_displacement;
  if (b.wants("points"))
    b.add("points", slopes.edges.sum_by_column(pull, b.shape("points").sizes[0]));
  if (b.wants("queries")) b.add("queries", -slopes.edges.sum_by_row(pull));
  if (b.wants("radius")) b.add("radius", at::zeros_like(b.tensor("radius")));
  if (slopes.boxes && b.wants("period")) b.add("period", -slopes.boxes->sum(slopes.crossed * pull));
}

void search_forward(Forward& f) {
  const Slopes slopes(f, f.results);
  Tensor motion =
      differences(slopes.edges, f.tangent_or_zeros("points"), f.tangent_or_zeros("queries"));
  if (slopes.boxes && f.tangent("period").defined())
    motion = motion - slopes.crossed * slopes.boxes->by_edge(f.tangent("period"));
  f.add((slopes.by_displacement * motion).sum(1));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  const auto saves = [](const Call&, std::string_view name) { return name != "distance"; };
  impl_autograd(library, "_search", {saves, search_backward, search_forward});
  for (const char* name : {"neighbors_from_lists", "invert_neighbors", "_row_splits"}) {
    impl_autograd(library, name, {});
  }
}

}  // namespace torch_ops::neighbors
