#include "continuous_conv/geometry.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "segments/inverse.h"

namespace torch_ops::continuous_conv {
namespace {

// Each edge's input position minus its output position, to the nearest image. Map coordinates have
// no digits to spare in float32, but their differences do.
Tensor narrowed_displacements(const Convolution& c, FilterOptions options) {
  const OwnedGeometry owner(c.bare_geometry(), options, at::kDouble);
  Geometry wide = owner.view;
  wide.transposed = false, wide.extents = nullptr, wide.scale = 1;
  Tensor out = at::empty({c.index.numel(), 3}, c.features.options().dtype(at::kFloat));
  Launcher(out.device())([&](const auto& context) {
    edge_values(context, {wide, EdgeValueParams::Value::Displacement, out.data_ptr()});
  });
  if (c.spare) segments::clear_spare_room(out, c.row_splits.contiguous());
  return out;
}

// The same where each cloud has its own period, of which the kernels know nothing.
Tensor boxed_displacements(Convolution c, at::ScalarType type) {
  const Tensor period = c.period.value_or(Tensor()).to(type);
  c.period = period.masked_fill(period.lt(0), poison<double>());
  return c.boxes().nearest_image(c.differences());
}

}  // namespace

OwnedGeometry::OwnedGeometry(const Convolution& c, FilterOptions options, at::ScalarType real)
    : real_(real), index_(c.index.contiguous()), row_splits_(c.row_splits.contiguous()) {
  const at::ScalarType position = c.has_wide_positions() ? at::kDouble : real;
  row_positions_ = c.out_positions.to(position).contiguous();
  column_positions_ = c.inp_positions.is_same(c.out_positions)
                          ? row_positions_
                          : c.inp_positions.to(position).contiguous();
  if (c.out_row_splits) {
    displacements_ = boxed_displacements(c, position).to(real).contiguous();
  } else if (position != real) {
    displacements_ = narrowed_displacements(c, options);
  }

  const auto data = [&](const OptionalTensor& tensor) {
    return tensor ? borrow(tensor->to(real)) : nullptr;
  };
  const auto cells = [&](int axis) { return static_cast<int>(c.filters.size(axis)); };
  const bool number = is_number(c.extents);
  const double extent = number ? c.extents.item<double>() : 1;
  const int axes = c.extents.dim() == 2 ? static_cast<int>(c.extents.size(1)) : 1;
  view = {.lists = lists_of(index_, row_splits_, c.features.size(0), c.spare),
          .row_positions = nullptr,
          .column_positions = nullptr,
          .transposed = c.transposed,
          .positions_by_edge = displacements_.defined(),
          .scale = real == at::kFloat ? 2 / static_cast<float>(extent) : 2 / extent,
          .extents = number ? nullptr : data(c.extents),
          .extents_point_stride = c.extents.numel() > axes ? axes : 0,
          .extents_axis_stride = axes == 3 && c.extents.numel() > 0 ? 1 : 0,
          .period = displacements_.defined() ? nullptr : data(c.period),
          .offset = c.align_corners ? nullptr : data(c.offset),
          .weights = data(c.weights),
          .weight_order = nullptr,
          .motion = data(c.motion),
          .motions = c.motions(),
          .basis = nullptr,
          .has_basis = false,
          .longest_row = 0,
          .size = {cells(2), cells(1), cells(0)},
          .mapping = options.mapping,
          .interpolation = options.interpolation,
          .window = options.window,
          .align_corners = c.align_corners,
          .axes = {}};
  point_at_positions();
  const float border = options.interpolation == Interpolation::LinearBorder ? 1 : 0;
  for (int a = 0; a < 3; ++a) {
    const auto last = static_cast<float>(view.size[a] - 1);
    view.axes[a] = {(c.align_corners ? last : last + 1) / 2, last / 2, -border, last + border};
  }
}

OwnedGeometry::OwnedGeometry(const Tensor& basis, const Tensor& index, const Tensor& row_splits,
                             int64_t columns, bool spare)
    : real_(basis.scalar_type()), index_(index.contiguous()), row_splits_(row_splits.contiguous()) {
  view.lists = lists_of(index_, row_splits_, columns, spare);
  view.basis = borrow(basis);
  view.has_basis = true;
  view.size[0] = static_cast<int>(basis.size(1)), view.size[1] = view.size[2] = 1;
  view.window = Window::None;
}

const void* OwnedGeometry::borrow(const Tensor& tensor) {
  return owned_.emplace_back(tensor.contiguous()).const_data_ptr();
}

void OwnedGeometry::point_at_positions() {
  if (view.has_basis) return;
  const bool by_edge = view.positions_by_edge;
  view.row_positions = by_edge ? borrow(at::zeros(row_positions_.sizes(), displacements_.options()))
                               : row_positions_.const_data_ptr();
  view.column_positions = (by_edge ? displacements_ : column_positions_).const_data_ptr();
}

void OwnedGeometry::invert() {
  const bool spare = view.lists.has_spare_room();
  const segments::InvertedLists inverse =
      segments::kept_inverse(index_, row_splits_, view.lists.columns, spare);
  owned_.insert(owned_.end(), {inverse.index, inverse.row_splits});
  view.lists = lists_of(inverse.index, inverse.row_splits, view.lists.rows, spare);
  view.weight_order = static_cast<const int64_t*>(borrow(inverse.edges));
  view.transposed = !view.transposed;
  std::swap(row_positions_, column_positions_);
  if (displacements_.defined()) displacements_.neg_();
  point_at_positions();
  is_inverted_ = true;
}

const int32_t* OwnedGeometry::follow(const SweepPlan& plan, bool sums_over_rows) {
  view.longest_row = plan.longest_row;
  if (!plan.is_by_cells) return plan.is_ordered ? order_in_space() : nullptr;

  // Each row's result is the same in any order, so one that is out of date only costs time.
  Launcher launcher(index_.device());
  const bool is_kept = !sums_over_rows && launcher.can_wait();
  const Slot slot(index_, is_inverted_ ? Derivation::ColumnsByCells : Derivation::RowsByCells,
                  Trust::Verified, {view.lists.rows, view.cells()});
  std::shared_ptr<Derived> kept = is_kept ? slot.find<Derived>() : nullptr;
  if (kept == nullptr) {
    const int32_t* in_space = plan.is_ordered ? order_in_space() : nullptr;
    kept = std::make_shared<Derived>();
    const auto allocate = [&] {
      kept->memory = {at::empty({view.lists.rows}, index_.options().dtype(at::kInt))};
    };
    is_kept ? outside_graphs(index_.device(), allocate) : allocate();
    launcher([&]<class Context>(const Context& context) {
      if constexpr (std::is_same_v<Context, CudaContext>)
        order_by_cells(context, view, in_space, kept->memory[0].data_ptr<int32_t>());
    });
    if (is_kept) slot.keep(kept);
  }
  return orders_.emplace_back(std::move(kept))->memory[0].const_data_ptr<int32_t>();
}

const int32_t* OwnedGeometry::order_in_space() {
  Launcher launcher(index_.device());
  const int64_t rows = view.lists.rows;
  const Slot slot(index_, is_inverted_ ? Derivation::ColumnOrder : Derivation::RowOrder,
                  Trust::Verified, {rows, view.has_basis ? 1 : 0});
  std::shared_ptr<Derived> kept = slot.find<Derived>();
  const bool is_new = kept == nullptr;
  if (is_new) {
    kept = std::make_shared<Derived>();
    const auto allocate = [&] {
      kept->memory = {at::empty({rows}, index_.options().dtype(at::kInt)),
                      at::empty({2, Fingerprints::kParts}, index_.options().dtype(at::kLong))};
    };
    // A graph sorts at each replay, in its own memory.
    launcher.can_wait() ? outside_graphs(index_.device(), allocate) : allocate();
  }
  auto* order = kept->memory[0].data_ptr<int32_t>();
  launcher([&]<class Context>(const Context& context) {
    if constexpr (std::is_same_v<Context, CudaContext>) {
      using Action = Fingerprints::Action;
      refresh_order(context, {rows,
                              view.lists,
                              view.has_basis ? DType::Float : dtype_of(row_positions_),
                              view.has_basis ? nullptr : row_positions_.const_data_ptr(),
                              real_ == at::kDouble ? DType::Double : DType::Float,
                              view.extents,
                              view.scale,
                              {static_cast<uint64_t*>(kept->memory[1].data_ptr()),
                               is_new ? Action::Sort : Action::Verify},
                              order});
    }
  });
  if (is_new && launcher.can_wait()) slot.keep(kept);
  orders_.push_back(std::move(kept));
  return order;
}

}  // namespace torch_ops::continuous_conv
