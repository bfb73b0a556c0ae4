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
  Tensor by_displacement;
  Tensor crossed;  // undefined without a period

  Slopes(const Call& search, const Tensor& index, const Tensor& row_splits) {
    Tensor displacement =
        displacements(search.tensor("points"), search.tensor("queries"), index, row_splits);
    if (const Tensor period = search.tensor("period"); period.defined()) {
      crossed = periods_crossed(displacement, period);
      displacement = displacement - crossed * period.masked_fill(period.isinf(), 0);
    }
    by_displacement = distance_slope(displacement, search["metric"].toStringView());
  }
};

void search_backward(Backward& b) {
  const Tensor &index = b.results[1], &row_splits = b.results[2];
  const Slopes slopes(b, index, row_splits);
  const Tensor pull = b.grads[0].unsqueeze(1) * slopes.by_displacement;
  if (b.wants("points"))
    b.add("points", segments::call::scatter_sum(pull, index, b.shape("points").sizes[0]));
  if (b.wants("queries")) b.add("queries", -segments::call::segment_sum(pull, row_splits));
  if (b.wants("radius")) b.add("radius", at::zeros_like(b.tensor("radius")));
  if (b.wants("period")) b.add("period", -(slopes.crossed * pull).sum(0));
}

void search_forward(Forward& f) {
  const Tensor &index = f.results[1], &row_splits = f.results[2];
  const Slopes slopes(f, index, row_splits);
  Tensor motion =
      displacements(f.tangent_or_zeros("points"), f.tangent_or_zeros("queries"), index, row_splits);
  if (f.tangent("period").defined()) motion = motion - slopes.crossed * f.tangent("period");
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
