// Summing rows and expanding them are each other's gradient, and so are gathering and scattering.
#include <ATen/ops/diff.h>
#include <ATen/ops/where.h>

#include "common/autograd.h"
#include "segments/ops.h"

namespace torch_ops::segments {
namespace {

// A mean's divisor and a count of ties can pass the range of the 16-bit floats.
Tensor widened(const Tensor& tensor) {
  return tensor.to(accumulation_type(tensor.scalar_type()));
}

struct SegmentReduce : torch::autograd::Function<SegmentReduce> {
  static Tensor forward(AutogradContext* context, const Tensor& values, const Tensor& row_splits,
                        std::string_view reduce, bool check) {
    const at::AutoDispatchBelowADInplaceOrView below;
    Tensor out = call::segment_reduce(values, row_splits, reduce, check);
    const bool picks = reduce == "min" || reduce == "max";
    context->save_for_backward({row_splits, picks ? values : Tensor(), picks ? out : Tensor()});
    context->saved_data["mean"] = reduce == "mean";
    context->saved_data["entries"] = values.sym_size(0);
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& row_splits = saved[0];
    const auto expand = [&](const Tensor& rows) {
      return call::segment_expand(rows, row_splits, context->saved_data["entries"].toSymInt());
    };
    const auto expand_share = [&](const Tensor& count) {
      return expand((widened(grads[0]) / count.clamp_min(1)).to(grads[0].scalar_type()));
    };

    Tensor grad;
    if (saved[1].defined()) {
      // Tied extremes share the gradient, as in torch.amax. A NaN is its row's extreme.
      const Tensor values = saved[1].detach();
      const Tensor picked = values.eq(expand(saved[2].detach())).logical_or(values.isnan());
      grad = at::where(picked, expand_share(call::segment_sum(picked.to(at::kInt), row_splits)), 0);
    } else if (context->saved_data["mean"].toBool()) {
      Tensor sizes = at::diff(row_splits);
      while (sizes.dim() < grads[0].dim()) sizes = sizes.unsqueeze(-1);
      grad = expand_share(sizes);
    } else {
      grad = expand(grads[0]);
    }
    return {grad, {}, {}, {}};
  }
};

struct SegmentExpand : torch::autograd::Function<SegmentExpand> {
  static Tensor forward(AutogradContext* context, const Tensor& values, const Tensor& row_splits,
                        c10::SymInt entries) {
    const at::AutoDispatchBelowADInplaceOrView below;
    context->save_for_backward({row_splits});
    return call::segment_expand(values, row_splits, std::move(entries));
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {call::segment_sum(grads[0], context->get_saved_variables()[0]), {}, {}};
  }
};

struct Gather : torch::autograd::Function<Gather> {
  static Tensor forward(AutogradContext* context, const Tensor& values, const Tensor& index) {
    const at::AutoDispatchBelowADInplaceOrView below;
    Tensor out = call::gather(values, index);
    context->save_for_backward({index});
    context->saved_data["columns"] = values.sym_size(0);
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor index = context->get_saved_variables()[0];
    return {call::scatter_sum(grads[0], index, context->saved_data["columns"].toSymInt()), {}};
  }
};

struct ScatterSum : torch::autograd::Function<ScatterSum> {
  static Tensor forward(AutogradContext* context, const Tensor& values, const Tensor& index,
                        c10::SymInt columns) {
    const at::AutoDispatchBelowADInplaceOrView below;
    context->save_for_backward({index});
    return call::scatter_sum(values, index, std::move(columns));
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {call::gather(grads[0], context->get_saved_variables()[0]), {}, {}};
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  impl_autograd<SegmentReduce>(library, "segment_reduce");
  impl_autograd<SegmentExpand>(library, "_segment_expand");
  impl_autograd<Gather>(library, "_gather");
  impl_autograd<ScatterSum>(library, "_scatter_sum");
}

}  // namespace torch_ops::segments
