// The gradient that arrives for a result takes the place of that result's operand, and so does an
// operand's tangent: see ops.h.
#include "common/autograd.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include "continuous_conv/ops.h"
#include "neighbors/space.h"
#include "segments/ops.h"

namespace torch_ops::continuous_conv {
namespace {

constexpr std::array kOperandNames = {"grad", "features", "filters"};
constexpr std::array kMovingNames = {"inp_positions", "out_positions", "period", "extents",
                                     "offset"};

[[noreturn]] void refuse_second_derivative() {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false,
      "a second derivative of a continuous convolution is not implemented if it is by positions, "
      "extents, offset, "
      "importances or the period. Detach those, or take only their first derivative");
}

// The lists were checked in the forward call.
Convolution unchecked(const Call& call) {
  auto c = unboxed<Convolution>(call);
  c.check = false;
  return c;
}

Convolution with_operand(Convolution c, Operand operand, const Tensor& value) {
  if (operand == kGrad) c.grad = value;
  if (operand == kFeatures) c.features = value;
  if (operand == kFilters) c.filters = value;
  return c;
}

bool shares_extents(const Convolution& c) {
  return c.extents.dim() == 0 || c.extents.sym_size(0) == 1;
}

bool wants_positions(const Backward& b) {
  return b.wants("inp_positions") || b.wants("out_positions") || b.wants("period");
}

// From each edge's gradients, [E, 3] or undefined, to those of what the edges share.
void add_geometry(Backward& b, const Convolution& c, const Tensor& by_position, Tensor by_extents) {
  const c10::SymInt inputs = c.features.sym_size(0);
  const segments::Edges edges = c.edges();
  if (b.wants("inp_positions")) b.add("inp_positions", edges.sum_by_column(by_position, inputs));
  if (b.wants("out_positions")) b.add("out_positions", -edges.sum_by_row(by_position));
  if (b.wants("period")) {
    const neighbors::Boxes boxes = c.boxes();
    b.add("period", -boxes.sum(boxes.crossed(c.differences()) * by_position));
  }
  if (!b.wants("extents")) return;
  if (c.extents.dim() < 2 || c.extents.sym_size(1) == 1) by_extents = by_extents.sum(1);
  const Tensor sums = shares_extents(c) ? edges.sum(by_extents)
                      : c.transposed    ? edges.sum_by_column(by_extents, inputs)
                                        : edges.sum_by_row(by_extents);
  b.add("extents", sums.reshape_symint(c.extents.sym_sizes()));
}

// The other way: each edge's tangents, [E, 3].
struct Motion {
  Tensor displacement;  // input minus output
  Tensor extents;

  Motion(const Forward& f, const Convolution& c, const at::TensorOptions& real) {
    const auto tangent = [&](const char* name) { return f.tangent_or_zeros(name).to(real); };
    const segments::Edges edges = c.edges();
    displacement =
        neighbors::differences(edges, tangent("inp_positions"), tangent("out_positions"));
    if (f.tangent("period").defined()) {
      const neighbors::Boxes boxes = c.boxes();
      displacement =
          displacement - boxes.crossed(c.differences()).to(real) * boxes.by_edge(tangent("period"));
    }
    extents = tangent("extents");
    while (extents.dim() < 2) extents = extents.unsqueeze(-1);
    if (!shares_extents(c))
      extents = c.transposed ? edges.of_columns(extents) : edges.of_rows(extents);
    extents = extents.expand_as(displacement);
  }
};

void convolve_backward(Backward& b) {
  const Convolution saved = unchecked(b);
  const std::array by_edges{wants_positions(b), b.wants("extents"), b.wants("offset"),
                            b.wants("weights")};
  const bool wants_edges = by_edges != std::array<bool, 4>{};
  if (saved.motion && (wants_edges || b.wants("motion"))) refuse_second_derivative();

  const auto arrived = in_places<3>(b.grads, saved.wanted);
  for (const Operand operand : {kGrad, kFeatures, kFilters}) {
    if (!arrived[operand].defined()) continue;
    const Convolution c = with_operand(saved, operand, arrived[operand]);
    std::array others{b.wants("grad"), b.wants("features"), b.wants("filters")};
    others[operand] = false;
    if (others != std::array<bool, 3>{}) {
      const auto parts = call::convolve(c, others);
      for (const Operand other : {kGrad, kFeatures, kFilters}) {
        if (others[other]) b.add(kOperandNames[other], parts[other]);
      }
    }
    if (!wants_edges) continue;
    const auto parts = call::edge_gradients(c, by_edges);
    add_geometry(b, c, parts[kByPosition], parts[kByExtents]);
    if (b.wants("offset")) b.add("offset", c.edges().sum(parts[kByOffset]));
    if (b.wants("weights")) b.add("weights", parts[kByWeights]);
  }
}

void convolve_forward(Forward& f) {
  const Convolution primal = unchecked(f);
  // Adds the results of `c`, but for the one that does not depend on the operand `without`.
  const auto add = [&](const Convolution& c, std::optional<Operand> without) {
    std::array<bool, 3> wanted{primal.wanted[kGrad], primal.wanted[kFeatures],
                               primal.wanted[kFilters]};
    if (without) wanted[*without] = false;
    if (wanted == std::array<bool, 3>{}) return;
    size_t result = 0;
    const auto parts = call::convolve(c, wanted);
    for (const Operand operand : {kGrad, kFeatures, kFilters}) {
      if (wanted[operand]) f.add(parts[operand], result);
      result += primal.wanted[operand] ? 1 : 0;
    }
  };
  for (const Operand operand : {kGrad, kFeatures, kFilters}) {
    if (const Tensor& tangent = f.tangent(kOperandNames[operand]); tangent.defined())
      add(with_operand(primal, operand, tangent), operand);
  }
  if (f.tangent("weights").defined()) {
    Convolution c = primal;
    c.weights = f.tangent("weights");
    add(c, std::nullopt);
  }

  const auto moves = [&](const char* name) { return f.tangent(name).defined(); };
  if (!moves("motion") && std::none_of(kMovingNames.begin(), kMovingNames.end(), moves)) return;
  if (primal.motion) refuse_second_derivative();
  const auto real =
      primal.features.options().dtype(accumulation_type(primal.features.scalar_type()));
  const Motion motion(f, primal, real);
  const Tensor offset = moves("offset") ? f.tangent("offset").to(real) : at::zeros({3}, real);
  Convolution c = primal;
  c.motion = at::stack({c.transposed ? -motion.displacement : motion.displacement, motion.extents,
                        offset.expand_as(motion.extents)},
                       1);
  add(c, std::nullopt);
}

// Only the windows themselves have derivatives.
Convolution window_arguments(const Call& call) {
  Convolution c = unchecked(call);
  if (c.wanted[kWindowByPosition] || c.wanted[kWindowByExtents]) refuse_second_derivative();
  return c;
}

void windows_backward(Backward& b) {
  const Convolution c = window_arguments(b);
  const auto slopes = call::windows(c, {false, wants_positions(b), b.wants("extents")});
  const auto pull = [&](const Tensor& slope) {
    return slope.defined() ? b.grads[0].unsqueeze(1) * slope : slope;
  };
  add_geometry(b, c, pull(slopes[kWindowByPosition]), pull(slopes[kWindowByExtents]));
}

void windows_forward(Forward& f) {
  const Convolution c = window_arguments(f);
  const auto slopes = call::windows(c, {false, true, true});
  const Motion motion(f, c, f.results[0].options());
  f.add(
      (slopes[kWindowByPosition] * motion.displacement + slopes[kWindowByExtents] * motion.extents)
          .sum(1));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  impl_autograd(library, "_convolve", {nullptr, convolve_backward, convolve_forward});
  impl_autograd(library, "_edge_windows", {nullptr, windows_backward, windows_forward});
  impl_autograd(library, "_convolve_edge_gradients",
                {[](const Call&, std::string_view) { return false; },
                 [](Backward&) { refuse_second_derivative(); },
                 [](Forward&) { refuse_second_derivative(); }});
}

}  // namespace torch_ops::continuous_conv
