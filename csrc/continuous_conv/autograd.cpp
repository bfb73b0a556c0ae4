// The gradient that arrives for a result takes the place of that result's operand: see ops.h.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "common/autograd.h"
#include "continuous_conv/ops.h"
#include "neighbors/space.h"
#include "segments/ops.h"

namespace torch_ops::continuous_conv {
namespace {

// The differentiable inputs, after the three operands.
enum Input { kInpPositions = 3, kOutPositions, kExtents, kOffset, kWeights, kPeriod, kInputs };
using Gradients = std::array<Tensor, kInputs>;
using Needs = std::array<bool, kInputs>;

void accumulate(Tensor& total, const Tensor& part) {
  total = total.defined() ? total + part : part;
}

// Sums [E, 3] to the shape of the extents.
Tensor reduce_to_extents(const Convolution& c, Tensor by_edge) {
  if (c.extents.dim() < 2 || c.extents.sym_size(1) == 1) by_edge = by_edge.sum(1);
  const bool shared = c.extents.dim() == 0 || c.extents.sym_size(0) == 1;
  const Tensor sums = shared ? by_edge.sum(0)
                      : c.transposed
                          ? segments::call::scatter_sum(by_edge, c.index, c.features.sym_size(0))
                          : segments::call::segment_sum(by_edge, c.row_splits);
  return sums.reshape_symint(c.extents.sym_sizes()).to(c.extents.options());
}

void add_operand_gradients(const Convolution& c, Operands wanted, Gradients& totals) {
  if (wanted == Operands{}) return;
  const std::vector<Tensor> parts = call::convolve(c, wanted);
  auto part = parts.begin();
  for (const Operand operand : {kGrad, kFeatures, kFilters}) {
    if (wanted[operand]) accumulate(totals[operand], *part++);
  }
}

void add_geometry_gradients(const Convolution& c, const Needs& needs, Gradients& totals) {
  const EdgeGradients wanted{needs[kInpPositions] || needs[kOutPositions] || needs[kPeriod],
                             needs[kExtents], needs[kOffset], needs[kWeights]};
  if (wanted == EdgeGradients{}) return;
  const std::vector<Tensor> parts = call::convolve_edge_gradients(c, wanted);
  if (needs[kInpPositions])
    accumulate(totals[kInpPositions],
               segments::call::scatter_sum(parts[0], c.index, c.features.sym_size(0)));
  if (needs[kOutPositions])
    accumulate(totals[kOutPositions], -segments::call::segment_sum(parts[0], c.row_splits));
  if (needs[kPeriod]) {
    const auto real = [&](const Tensor& positions) { return positions.to(parts[0].scalar_type()); };
    const Tensor displacement =
        segments::call::gather(real(c.inp_positions), c.index) -
        segments::call::segment_expand(real(c.out_positions), c.row_splits, c.index.sym_size(0));
    accumulate(
        totals[kPeriod],
        -(neighbors::periods_crossed(displacement, c.period.value_or(Tensor())) * parts[0]).sum(0));
  }
  auto part = parts.begin() + (wanted[kByPosition] ? 1 : 0);
  if (needs[kExtents]) accumulate(totals[kExtents], reduce_to_extents(c, *part++));
  if (needs[kOffset]) accumulate(totals[kOffset], (part++)->sum(0));
  if (needs[kWeights]) accumulate(totals[kWeights], *part);
}

struct Convolve : torch::autograd::Function<Convolve> {
  // Autograd finds the inputs among the arguments, so they are passed once more beside `c`.
  template <class... Inputs>
  static variable_list forward(AutogradContext* context, const Convolution& c, Operands wanted,
                               const Inputs&... /*inputs*/) {
    const at::AutoDispatchBelowADInplaceOrView below;
    context->save_for_backward({c.grad.value_or(Tensor()), c.features, c.filters, c.inp_positions,
                                c.out_positions, c.extents, c.offset.value_or(Tensor()),
                                c.weights.value_or(Tensor()), c.period.value_or(Tensor()), c.index,
                                c.row_splits});
    auto& data = context->saved_data;
    data["mapping"] = std::string(c.coordinate_mapping);
    data["interpolation"] = std::string(c.interpolation);
    data["window"] = c.window ? c10::IValue(std::string(*c.window)) : c10::IValue();
    data["align_corners"] = c.align_corners;
    data["transposed"] = c.transposed;
    data["wanted"] = wanted;
    context->set_materialize_grads(false);
    return call::convolve(c, wanted);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list s = context->get_saved_variables();
    auto& data = context->saved_data;
    const Convolution saved{if_defined(s[kGrad]),
                            s[kFeatures],
                            s[kFilters],
                            s[kInpPositions],
                            s[kOutPositions],
                            s[kExtents],
                            if_defined(s[kOffset]),
                            if_defined(s[kWeights]),
                            s[kInputs],
                            s[kInputs + 1],
                            data["mapping"].toStringView(),
                            data["interpolation"].toStringView(),
                            data["window"].toOptional<std::string_view>(),
                            data["align_corners"].toBool(),
                            data["transposed"].toBool(),
                            false,
                            if_defined(s[kPeriod])};
    // Absent inputs have no number in needs_input_grad.
    Needs needs{};
    for (size_t input = 0, number = 0; input < kInputs; ++input) {
      needs[input] = s[input].defined() && context->needs_input_grad(number++);
    }

    Gradients totals;
    auto grad = grads.begin();
    for (const Operand operand : {kGrad, kFeatures, kFilters}) {
      if (!data["wanted"].toBoolList()[operand]) continue;
      const Tensor& arrived = *grad++;
      if (!arrived.defined()) continue;
      Convolution c = saved;
      if (operand == kGrad) c.grad = arrived;
      if (operand == kFeatures) c.features = arrived;
      if (operand == kFilters) c.filters = arrived;
      Operands others{needs[kGrad], needs[kFeatures], needs[kFilters]};
      others[operand] = false;
      add_operand_gradients(c, others, totals);
      add_geometry_gradients(c, needs, totals);
    }
    variable_list out(2);
    out.insert(out.end(), totals.begin(), totals.end());
    return out;
  }
};

std::vector<Tensor> convolve_autograd(const Convolution& c, Operands wanted) {
  return Convolve::apply(c, wanted, c.grad, c.features, c.filters, c.inp_positions, c.out_positions,
                         c.extents, c.offset, c.weights, c.period);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  library.impl("_convolve", &with_flat_arguments<convolve_autograd, Operands>);
  library.impl("_convolve_edge_gradients", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace torch_ops::continuous_conv
