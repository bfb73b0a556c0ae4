// The gradient that arrives for a result takes the place of that result's operand, and so does an
// operand's tangent: see ops.h. One that arrives for an edge's gradient, or a tangent of the
// geometry, is a motion: see Geometry.
#include "common/autograd.h"

#include <ATen/ops/cat.h>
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

void refuse_third_derivative_if(bool is_third) {
  TORCH_CHECK_NOT_IMPLEMENTED(!is_third,
                              "a third derivative of a continuous convolution by positions, "
                              "extents, offset or the period is not implemented. "
                              "Detach those, or write the filter as a basis for basis_conv");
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

// A motion, [E, 3, 3], from parts that expand to [E, 3] or are undefined. By symmetry, it also
// makes a motion's gradient from the edges' gradients.
Tensor motion_of(const Convolution& c, const Tensor& displacement, const Tensor& extents,
                 const Tensor& offset) {
  const Tensor& any = displacement.defined() ? displacement : extents.defined() ? extents : offset;
  const auto whole = [&](const Tensor& part) {
    return (part.defined() ? part : at::zeros({}, any.options()))
        .expand_symint({c.index.sym_size(0), 3});
  };
  return at::stack({whole(c.transposed && displacement.defined() ? -displacement : displacement),
                    whole(extents), whole(offset)},
                   1);
}

Tensors motions_of(const Convolution& c) {
  return c.motion ? c.motion->split(3, 1) : Tensors{};
}

Convolution with_motions(Convolution c, const Tensors& motions) {
  refuse_third_derivative_if(motions.size() > 2);
  c.motion = std::nullopt;
  if (!motions.empty()) c.motion = motions.size() == 1 ? motions[0] : at::cat(motions, 1);
  return c;
}

Convolution moved(const Convolution& c, const Tensor& motion) {
  Tensors motions = motions_of(c);
  motions.push_back(motion);
  return with_motions(c, motions);
}

std::array<Tensor, 4> by_edge(Convolution c, std::array<bool, 4> wanted) {
  refuse_third_derivative_if(c.motions() > 1);
  return call::edge_gradients(std::move(c), wanted);
}

// Adds the gradients of c's sum(grad * output). c is the saved call with one argument `replaced`,
// or with one more motion.
void add_gradients(Backward& b, const Convolution& c, std::string_view replaced) {
  const auto wants = [&](std::string_view name) { return name != replaced && b.wants(name); };
  if (const std::array operands{wants("grad"), wants("features"), wants("filters")};
      operands != std::array<bool, 3>{}) {
    const auto parts = call::convolve(c, operands);
    for (const Operand operand : {kGrad, kFeatures, kFilters}) {
      if (operands[operand]) b.add(kOperandNames[operand], parts[operand]);
    }
  }
  if (const std::array by_edges{wants_positions(b), wants("extents"), wants("offset"),
                                wants("weights")};
      by_edges != std::array<bool, 4>{}) {
    const auto parts = by_edge(c, by_edges);
    add_geometry(b, c, parts[kByPosition], parts[kByExtents]);
    if (by_edges[kByOffset]) b.add("offset", c.edges().sum(parts[kByOffset]));
    if (by_edges[kByWeights]) b.add("weights", parts[kByWeights]);
  }
  if (!wants("motion")) return;
  Tensors by_motions;
  for (int own = 0; own < unchecked(b).motions(); ++own) {
    Tensors others = motions_of(c);
    others.erase(others.begin() + own);
    const auto parts = by_edge(with_motions(c, others), {true, true, true, false});
    by_motions.push_back(motion_of(c, parts[kByPosition], parts[kByExtents], parts[kByOffset]));
  }
  b.add("motion", at::cat(by_motions, 1));
}

void convolve_backward(Backward& b) {
  const Convolution saved = unchecked(b);
  const auto arrived = in_places<3>(b.grads, saved.wanted);
  for (const Operand operand : {kGrad, kFeatures, kFilters}) {
    if (arrived[operand].defined())
      add_gradients(b, with_operand(saved, operand, arrived[operand]), kOperandNames[operand]);
  }
}

void edge_gradients_backward(Backward& b) {
  Convolution c = unchecked(b);
  const auto [position, extents, offset, weights] = in_places<4>(b.grads, c.wanted);
  if (position.defined() || extents.defined() || offset.defined())
    add_gradients(b, moved(c, motion_of(c, position, extents, offset)), "");
  if (!weights.defined()) return;
  c.weights = weights;
  add_gradients(b, c, "weights");
}

// The forward rule of either operator. `names` holds, for each result, the argument that it does
// not depend on.
template <size_t kCount>
void add_all_tangents(Forward& f,
                      std::array<Tensor, kCount> (*run)(Convolution, std::array<bool, kCount>),
                      const std::array<const char*, kCount>& names) {
  const Convolution primal = unchecked(f);
  const auto add = [&](const Convolution& c, std::string_view replaced) {
    std::array<bool, kCount> wanted{};
    for (size_t i = 0; i < kCount; ++i) wanted[i] = primal.wanted[i] && replaced != names[i];
    if (wanted != std::array<bool, kCount>{}) add_tangents(f, run(c, wanted), primal.wanted);
  };
  const auto moves = [&](const char* name) { return f.tangent(name).defined(); };
  for (const Operand operand : {kGrad, kFeatures, kFilters}) {
    const char* name = kOperandNames[operand];
    if (moves(name)) add(with_operand(primal, operand, f.tangent(name)), name);
  }
  if (moves("weights")) {
    Convolution c = primal;
    c.weights = f.tangent("weights");
    add(c, "weights");
  }
  for (int own = 0; own < primal.motions() && moves("motion"); ++own) {
    Tensors motions = motions_of(primal);
    motions[own] = f.tangent("motion").narrow(1, int64_t{3} * own, 3);
    add(with_motions(primal, motions), "motion");
  }
  if (std::none_of(kMovingNames.begin(), kMovingNames.end(), moves)) return;
  const auto real =
      primal.features.options().dtype(accumulation_type(primal.features.scalar_type()));
  const Motion motion(f, primal, real);
  const Tensor offset = moves("offset") ? f.tangent("offset").to(real) : Tensor();
  add(moved(primal, motion_of(primal, motion.displacement, motion.extents, offset)), "motion");
}

void convolve_forward(Forward& f) {
  add_all_tangents<3>(f, call::convolve, kOperandNames);
}

void edge_gradients_forward(Forward& f) {
  add_all_tangents<4>(f, by_edge, {"", "", "", "weights"});
}

void windows_backward(Backward& b) {
  const Convolution c = unchecked(b);
  refuse_third_derivative_if(c.motion.has_value());
  const auto [window, position, extents] = in_places<3>(b.grads, c.wanted);
  const std::array wanted{false, wants_positions(b), b.wants("extents")};
  if (position.defined() || extents.defined()) {
    const auto parts = call::windows(moved(c, motion_of(c, position, extents, {})), wanted);
    add_geometry(b, c, parts[kWindowByPosition], parts[kWindowByExtents]);
  }
  if (!window.defined()) return;
  auto parts = call::windows(c, wanted);
  for (Tensor& part : parts) {
    if (part.defined()) part = window.unsqueeze(1) * part;
  }
  add_geometry(b, c, parts[kWindowByPosition], parts[kWindowByExtents]);
}

void windows_forward(Forward& f) {
  const Convolution c = unchecked(f);
  refuse_third_derivative_if(c.motion.has_value());
  const Motion motion(f, c, f.results[0].options());
  std::array<Tensor, 3> parts;
  if (c.wanted[kWindowByPosition] || c.wanted[kWindowByExtents]) {
    parts = call::windows(moved(c, motion_of(c, motion.displacement, motion.extents, {})),
                          {false, c.wanted[kWindowByPosition], c.wanted[kWindowByExtents]});
  }
  if (c.wanted[kWindow]) {
    const auto slopes = call::windows(c, {false, true, true});
    parts[kWindow] = (slopes[kWindowByPosition] * motion.displacement +
                      slopes[kWindowByExtents] * motion.extents)
                         .sum(1);
  }
  add_tangents(f, parts, c.wanted);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  impl_autograd(library, "_convolve", {nullptr, convolve_backward, convolve_forward});
  impl_autograd(library, "_edge_windows", {nullptr, windows_backward, windows_forward});
  impl_autograd(library, "_convolve_edge_gradients",
                {nullptr, edge_gradients_backward, edge_gradients_forward});
}

}  // namespace torch_ops::continuous_conv
