// The gradient of the distances. It is made of differentiable calls, and so holds to any order.
#include <ATen/ops/zeros_like.h>

#include "common/autograd.h"
#include "neighbors/ops.h"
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

struct Search : torch::autograd::Function<Search> {
  static variable_list forward(AutogradContext* context, const Tensor& points,
                               const Tensor& queries, const OptionalTensor& radius, int64_t k,
                               std::string_view metric, bool ignore_query_point,
                               const OptionalTensor& points_row_splits,
                               const OptionalTensor& queries_row_splits,
                               const OptionalTensor& period) {
    const at::AutoDispatchBelowADInplaceOrView below;
    auto [distance, index, row_splits] =
        call::search(points, queries, radius, k, metric, ignore_query_point, points_row_splits,
                     queries_row_splits, period);
    context->save_for_backward(
        {points, queries, index, row_splits, radius.value_or(Tensor()), period.value_or(Tensor())});
    context->saved_data["metric"] = std::string(metric);
    context->saved_data["last"] = 2 + (radius ? 1 : 0) + (points_row_splits ? 2 : 0);
    context->mark_non_differentiable({index, row_splits});
    context->set_materialize_grads(false);
    return {distance, index, row_splits};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list out(9);
    if (!grads[0].defined()) return out;
    const variable_list saved = context->get_saved_variables();
    const Tensor &points = saved[0], &queries = saved[1], &index = saved[2], &row_splits = saved[3];
    const Tensor& period = saved[5];
    Tensor displacement = segments::call::gather(points, index) -
                          segments::call::segment_expand(queries, row_splits, index.sym_size(0));
    const Tensor crossed = period.defined() ? periods_crossed(displacement, period) : Tensor();
    if (period.defined())
      displacement = displacement - crossed * period.masked_fill(period.isinf(), 0);
    const Tensor pull = grads[0].unsqueeze(1) *
                        distance_slope(displacement, context->saved_data["metric"].toStringView());
    if (context->needs_input_grad(0))
      out[0] = segments::call::scatter_sum(pull, index, points.sym_size(0));
    if (context->needs_input_grad(1)) out[1] = -segments::call::segment_sum(pull, row_splits);
    // The radius picks the edges but moves no distance.
    if (saved[4].defined() && context->needs_input_grad(2)) out[2] = at::zeros_like(saved[4]);
    // Absent inputs have no number in needs_input_grad, and the period is the last.
    if (period.defined() && context->needs_input_grad(context->saved_data["last"].toInt()))
      out[8] = -(crossed * pull).sum(0);
    return out;
  }
};

ThreeTensors search_autograd(const Tensor& points, const Tensor& queries,
                             const OptionalTensor& radius, int64_t k, std::string_view metric,
                             bool ignore_query_point, const OptionalTensor& points_row_splits,
                             const OptionalTensor& queries_row_splits,
                             const OptionalTensor& period) {
  const variable_list out = Search::apply(points, queries, radius, k, metric, ignore_query_point,
                                          points_row_splits, queries_row_splits, period);
  return {out[0], out[1], out[2]};
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  library.impl("_search", &search_autograd);
}

}  // namespace torch_ops::neighbors
