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

Edges rows_of(const Call& call, c10::SymInt entries) {
  return {{}, call.tensor("row_splits"), std::move(entries), call["spare"].toBool()};
}

Edges columns_of(const Call& call) {
  const Tensor row_splits = call.tensor("row_splits");
  return edges_of(call.tensor("index"), row_splits, row_splits.defined());
}

// The entries that are their row's extreme. A NaN is one. Ties share the derivative, as in
// torch.amax.
struct Extremes {
  Tensor mask;
  Tensor count;    // by row, at least 1
  Tensor is_lost;  // with spare room: whether the list lacks edges, which leaves the mask empty

  Extremes(const Call& reduction, const Tensor& result) {
    const Tensor values = reduction.tensor("values").detach();
    const Edges rows = rows_of(reduction, values.sym_size(0));
    mask = values.eq(rows.of_rows(result.detach())).logical_or(values.isnan());
    count = rows.sum_by_row(mask.to(at::kInt)).clamp_min(1);
    if (rows.spare) is_lost = rows.is_incomplete();
  }

  Tensor unless_lost(const Tensor& derivative) const {
    return is_lost.defined() ? derivative.masked_fill(is_lost, poison<double>()) : derivative;
  }
};

// A mean's divisor and a count of ties can pass the range of the 16-bit floats, hence to_float32.
void reduce_backward(Backward& b) {
  const Tensor row_splits = b.tensor("row_splits");
  const Tensor& grad = b.grads[0];
  const auto expand = [&](const Tensor& rows) {
    return rows_of(b, b.shape("values").sizes[0]).of_rows(rows.to(grad.scalar_type()));
  };
  if (picks(b)) {
    const Extremes extremes(b, b.results[0]);
    return b.add("values", extremes.unless_lost(at::where(
                               extremes.mask, expand(to_float32(grad) / extremes.count), 0)));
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
  f.add(extremes.unless_lost(rows_of(f, picked.sym_size(0)).sum_by_row(picked) / extremes.count));
}

void expand_backward(Backward& b) {
  b.add("values", rows_of(b, b.grads[0].sym_size(0)).sum_by_row(b.grads[0]));
}

void gather_backward(Backward& b) {
  b.add("values", columns_of(b).sum_by_column(b.grads[0], b.shape("values").sizes[0]));
}

void scatter_backward(Backward& b) {
  b.add("values", columns_of(b).of_columns(b.grads[0]));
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
