// Summing rows and expanding them are each other's gradient, and so are gathering and scattering.
#include "common/autograd.h"

#include <ATen/ops/diff.h>
#include <ATen/ops/where.h>

#include "common/registration.h"
#include "segments/ops.h"

namespace torch_ops::segments {
namespace {

bool picks(const Call& reduction) {
  const std::string_view reduce = reduction["reduce"].toStringView();
  return reduce == "min" || reduce == "max";
}

// The entries that are their row's extreme. A NaN is one. Ties share the derivative, as in
// torch.amax.
struct Extremes {
  Tensor mask;
  Tensor count;  // by row, at least 1

  Extremes(const Call& reduction, const Tensor& result) {
    const Tensor values = reduction.tensor("values").detach();
    const Tensor row_splits = reduction.tensor("row_splits");
    mask = values.eq(call::segment_expand(result.detach(), row_splits, values.sym_size(0)))
               .logical_or(values.isnan());
    count = call::segment_sum(mask.to(at::kInt), row_splits).clamp_min(1);
  }
};

// A mean's divisor and a count of ties can pass the range of the 16-bit floats, hence to_float32.
void reduce_backward(Backward& b) {
  const Tensor row_splits = b.tensor("row_splits");
  const Tensor& grad = b.grads[0];
  const auto expand = [&](const Tensor& rows) {
    return call::segment_expand(rows.to(grad.scalar_type()), row_splits,
                                b.shape("values").sizes[0]);
  };
  if (picks(b)) {
    const Extremes extremes(b, b.results[0]);
    return b.add("values", at::where(extremes.mask, expand(to_float32(grad) / extremes.count), 0));
  }
  if (b["reduce"].toStringView() == "sum") return b.add("values", expand(grad));
  Tensor sizes = at::diff(row_splits).clamp_min(1);
  while (sizes.dim() < grad.dim()) sizes = sizes.unsqueeze(-1);
  b.add("values", expand(to_float32(grad) / sizes));
}

void reduce_forward(Forward& f) {
  if (!picks(f)) return f.add(f.with("values", f.tangent("values")).with("check", false).run_one());
  const Extremes extremes(f, f.results[0]);
  const Tensor picked = at::where(extremes.mask, to_float32(f.tangent("values")), 0);
  f.add(call::segment_sum(picked, f.tensor("row_splits")) / extremes.count);
}

void expand_backward(Backward& b) {
  b.add("values", call::segment_sum(b.grads[0], b.tensor("row_splits")));
}

void gather_backward(Backward& b) {
  b.add("values", call::scatter_sum(b.grads[0], b.tensor("index"), b.shape("values").sizes[0]));
}

void scatter_backward(Backward& b) {
  b.add("values", call::gather(b.grads[0], b.tensor("index")));
}

bool saves_lists(const Call& /*call*/, std::string_view name) {
  return name == "index" || name == "row_splits";
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  const auto saves = [](const Call& call, std::string_view name) {
    return picks(call) || saves_lists(call, name);
  };
  impl_autograd(library, "segment_reduce", {saves, reduce_backward, reduce_forward});
  impl_autograd(library, "_segment_expand", {saves_lists, expand_backward, linear_forward});
  impl_autograd(library, "_gather", {saves_lists, gather_backward, linear_forward});
  impl_autograd(library, "_scatter_sum", {saves_lists, scatter_backward, linear_forward});
}

}  // namespace torch_ops::segments
