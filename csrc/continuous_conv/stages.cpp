// Cuts the rows into chunks, and runs a kernel and a matrix product on each. The patches of one
// chunk are all the scratch memory that grows with the channels.
#include "continuous_conv/stages.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

namespace torch_ops::continuous_conv {
namespace {

template <class Context>
constexpr bool kOnGpu = std::is_same_v<Context, CudaContext>;

PointRows<const void*> rows_of(const Tensor& matrix) {
  return {dtype_of(matrix), matrix.size(1), matrix.const_data_ptr()};
}

template <class Body>
void for_each_chunk(const SweepPlan& plan, const int32_t* order, const Body& body) {
  for (int64_t first = 0; first < plan.rows; first += plan.chunk_rows)
    body(Chunk{order, first, std::min(plan.chunk_rows, plan.rows - first)});
}

// The first rows of a buffer that is allocated for the first chunk, the largest.
Tensor chunk_rows(Tensor& buffer, const Chunk& chunk, int64_t columns,
                  const at::TensorOptions& options) {
  if (!buffer.defined()) buffer = at::empty({chunk.size, columns}, options);
  return buffer.narrow(0, 0, chunk.size);
}

template <class Context>
Tensor load_chunk(const Context& context, const Geometry& geometry, const Chunk& chunk,
                  const Tensor& matrix, at::ScalarType type) {
  Tensor out = at::empty({chunk.size, matrix.size(1)}, matrix.options().dtype(type));
  load_rows(context, {geometry.lists, chunk, rows_of(matrix), out.data_ptr()});
  return out;
}

// Adds the chunks' parts of the filter's gradient, a few in float32 and those sums in float64.
class FilterSum {
 public:
  void add(const Tensor& part) {
    if (++parts_ % kRun == 0) {
      total_ = total_.defined() ? total_.add_(run_) : run_.to(at::kDouble);
      run_.reset();
    }
    run_ = run_.defined() ? run_.add_(part) : part;
  }
  Tensor result() const { return total_.defined() ? total_.add_(run_) : run_; }

 private:
  static constexpr int kRun = 32;
  int64_t parts_ = 0;
  Tensor run_;
  Tensor total_;
};

// One pass over the rows of a geometry, which builds their patches from the columns' values.
struct Sweep {
  Tensor column_values;  // [columns, A]
  Tensor filters;        // [cells, A, B]
  Tensor row_values;     // [rows, B]; needed for filter_result
  Tensor row_result;     // [rows, B] or undefined: patches x filters
  Tensor filter_result;  // [cells, A, B] or undefined: transposed patches x row values
};

template <class Context>
void sweep_by_chunks(const Context& context, const SweepParams& p, PointRows<const void*> features,
                     const Sweep& s) {
  const Geometry& geometry = p.geometry;
  const Tensor& values = s.column_values;
  const PatchLayout layout = p.plan.layout;
  const at::ScalarType type = accumulation_type(values.scalar_type());
  const int64_t length = geometry.cells() * layout.width;
  const int64_t outputs = s.filters.size(2);

  Tensor matrix;
  if (s.row_result.defined()) {
    const int64_t padding = layout.width - values.size(1);
    matrix = padding == 0 ? s.filters : at::constant_pad_nd(s.filters, {0, 0, 0, padding});
    matrix = matrix.to(type).contiguous().view({length, outputs});
  }

  Tensor buffer;
  FilterSum filter_sum;
  for_each_chunk(p.plan, p.order, [&](const Chunk& chunk) {
    const Tensor patches = chunk_rows(buffer, chunk, length, values.options().dtype(type));
    build_patches(context,
                  {geometry, chunk, features, layout, p.plan.patches.kernel, patches.data_ptr()});
    if (s.row_result.defined()) {
      if (chunk.order == nullptr && type == values.scalar_type()) {
        Tensor rows = s.row_result.narrow(0, chunk.first, chunk.size);
        at::mm_out(rows, patches, matrix);
      } else {
        const Tensor rows = at::mm(patches, matrix);
        store_rows(
            context,
            {chunk, rows.const_data_ptr(), {dtype_of(values), outputs, s.row_result.data_ptr()}});
      }
    }
    if (s.filter_result.defined()) {
      filter_sum.add(
          long_mm(patches.t(), load_chunk(context, geometry, chunk, s.row_values, type)));
    }
  });
  if (s.filter_result.defined()) {
    s.filter_result.copy_(filter_sum.result()
                              .view({geometry.cells(), layout.width, outputs})
                              .narrow(1, 0, values.size(1)));
  }
}

// Only the CPU's lists can be asked about their rows.
bool has_one_cell(const Geometry& g, bool on_cpu) {
  bool has = g.interpolation == Interpolation::Nearest && g.motions == 0 && g.lists.columns > 0;
  for (int64_t i = 0; on_cpu && has && i < g.lists.rows; ++i) {
    const Row row = g.lists.row(i);
    has = row.valid && row.size() <= kOneCellRow;
  }
  return has;
}

// For filters [cells, A, B].
SweepShape shape_of(const Geometry& g, const Tensor& filters, bool wants_filter) {
  // Only the CPU's lists can be asked how much of them is spare room.
  const int64_t edges = filters.is_cpu() ? g.lists.used() : g.lists.entries;
  return {dtype_of(filters),
          {g.size[0], g.size[1], g.size[2]},
          g.lists.rows,
          g.lists.columns,
          edges,
          filters.size(1),
          filters.size(2),
          wants_filter,
          g.motions,
          g.has_basis,
          g.weights != nullptr || g.window != Window::None,
          has_one_cell(g, filters.is_cpu()),
          allows_tf32()};
}

template <class Pointer>
FilterView<Pointer> view_of(const Tensor& filters) {
  if (!filters.defined()) return {};
  // Unlike data_ptr, this does not make a lazy clone copy itself. Results are never such clones.
  return {const_cast<void*>(filters.const_data_ptr()),
          {filters.stride(0), filters.stride(1), filters.stride(2)}};
}

// values [points, A] x filters [cells, A, few], as [points, cells, kTableOutputs].
[[maybe_unused]] Tensor table_of(const auto& context, const Tensor& values, const Tensor& filters) {
  const Tensor matrix = at::empty({values.size(1), filters.size(0) * kTableOutputs},
                                  values.options().dtype(at::kFloat));
  lay_out_filters(context, dtype_of(filters), view_of<const void*>(filters), filters.size(0),
                  filters.size(1), filters.size(2), matrix.data_ptr<float>());
  return at::mm(values.to(at::kFloat), matrix);
}

template <class Context>
void run_plan(const Context& context, const SweepParams& p, const Sweep& s) {
  const auto features = [&] {
    return patch_features(context, p.geometry, p.column_values, p.plan.layout);
  };
  if constexpr (!kOnGpu<Context>) {
    if (p.plan.patches.kernel == SweepKernel::OneCell) return one_cell_sweep(context, p);
    sweep_by_chunks(context, p, features(), s);
  } else {
    if (p.plan.patches.kernel == SweepKernel::Table) {
      const Tensor table = table_of(context, s.column_values, s.filters);
      sample_table(context, {p.geometry,
                             p.order,
                             table.const_data_ptr<float>(),
                             {p.column_values.dtype, p.outputs, p.row_result}});
    } else if (p.plan.patches.kernel == SweepKernel::OneCell) {
      one_cell_sweep(context, p, features());
    } else if (p.plan.patches.kernel == SweepKernel::Fused) {
      fused::run_sweep(context, p);
    } else if (p.plan.product.kernel == Product::Split) {
      split_sweep(context, p, features());
    } else {
      sweep_by_chunks(context, p, features(), s);
    }
  }
}

// The short and the long rows each have a launcher of their own, which frees its scratch memory.
void run_sweep(OwnedGeometry& geometry, Sweep s) {
  if (!s.row_result.defined() && !s.filter_result.defined()) return;
  Launcher launcher(s.filters.device());
  s.column_values = s.column_values.contiguous();
  s.row_values = s.filter_result.defined() ? s.row_values.contiguous() : Tensor();
  const SweepShape shape = shape_of(geometry.view, s.filters, s.filter_result.defined());
  const SweepPlan plan = planned(
      [&](const Overrides& overrides) { return plan_sweep(shape, launcher.chip(), overrides); });
  const int32_t* order = geometry.follow(plan, shape.wants_filter);
  const Tensor redone = plan.patches.kernel == SweepKernel::Fused
                            ? at::empty({shape.rows}, s.filters.options().dtype(at::kBool))
                            : Tensor();
  const SweepParams params{plan,
                           geometry.view,
                           order,
                           rows_of(s.column_values),
                           s.filters.size(2),
                           view_of<const void*>(s.filters),
                           s.row_values.defined() ? s.row_values.const_data_ptr() : nullptr,
                           s.row_result.defined() ? s.row_result.data_ptr() : nullptr,
                           view_of<void*>(s.filter_result),
                           redone.defined() ? redone.data_ptr<bool>() : nullptr};
  Launcher{s.filters.device()}([&](const auto& context) { run_plan(context, params, s); });
  launcher([&]<class Context>(const Context& context) {
    if constexpr (kOnGpu<Context>) add_long_rows(context, params);
  });
}

}  // namespace

void run_convolution(OwnedGeometry& geometry, const Operands& c,
                     const std::array<Tensor, 3>& results) {
  Launcher launcher(c.features.device());
  if (c.filters.numel() == 0 || geometry.view.lists.rows == 0) {
    for (const Tensor& result : results) {
      if (result.defined()) result.zero_();
    }
    return;
  }
  const Tensor &filters = c.filters, &filter_result = results[kFilters], &grad = c.grad;

  // The filters' gradient can come from the patches of either side. It goes with the features'
  // gradient if that builds patches, and none far larger, or where patches of few channels are
  // worth inverting the list.
  const int64_t inputs = c.features.size(0);
  const auto features_need_patches = [&] {
    SweepShape inverse = shape_of(geometry.view, filters.mT(), false);
    std::swap(inverse.rows, inverse.columns);
    return plan_sweep(inverse, launcher.chip(), current_overrides()).patches.kernel !=
           SweepKernel::Table;
  };
  const bool by_input = inputs > 0 && filter_result.defined() &&
                        (results[kFeatures].defined()
                             ? filters.size(2) < 8 * filters.size(1) && features_need_patches()
                             : !results[kGrad].defined() && 4 * filters.size(2) <= filters.size(1));
  run_sweep(geometry,
            {c.features, filters, grad, results[kGrad], by_input ? Tensor() : filter_result});
  if (by_input || (inputs > 0 && results[kFeatures].defined())) {
    geometry.invert();
    run_sweep(geometry, {grad, filters.mT(), c.features, results[kFeatures],
                         by_input ? filter_result.mT() : Tensor()});
  }
}

void run_edge_gradients(OwnedGeometry& geometry, const Operands& c,
                        const std::array<Tensor, 4>& results) {
  Launcher launcher(c.features.device());
  // The kernel passes over bad edges, and never meets those of broken rows.
  const bool has_terms = c.filters.numel() > 0;
  for (const Tensor& result : results) {
    if (result.defined()) result.fill_(has_terms ? poison<double>() : 0);
  }
  if (!has_terms || geometry.view.lists.entries == 0 || geometry.view.lists.rows == 0) return;

  const at::ScalarType type = accumulation_type(c.features.scalar_type());
  const Tensor features = c.features.contiguous(), grad = c.grad.contiguous();
  const Tensor& filters = c.filters;
  const auto data = [&](EdgeGradient which) {
    return results[which].defined() ? results[which].data_ptr() : nullptr;
  };
  const SweepPlan plan = planned([&](const Overrides& overrides) {
    return plan_edge_gradients(shape_of(geometry.view, filters, false), launcher.chip(), overrides);
  });
  const int32_t* order = geometry.follow(plan, false);
  EdgeGradientParams p{geometry.view,   {order, 0, plan.rows}, rows_of(features),
                       nullptr,         data(kByPosition),     data(kByExtents),
                       data(kByOffset), data(kByWeights)};
  launcher([&]<class Context>(const Context& context) {
    if constexpr (kOnGpu<Context>) {
      if (plan.patches.kernel == SweepKernel::Table) {
        const bool is_by_column = plan.has_table_by_column;
        const Tensor table = is_by_column ? table_of(context, features, filters)
                                          : table_of(context, grad, filters.mT());
        const Tensor few = (is_by_column ? grad : features).to(at::kFloat);
        const Tensor padded = at::constant_pad_nd(few, {0, kTableOutputs - few.size(1)});
        return table_gradients(context, {p, plan.piece, is_by_column, table.const_data_ptr<float>(),
                                         padded.const_data_ptr<float>()});
      }
      if (plan.patches.kernel == SweepKernel::Fused)
        return fused::run_edge_gradients(context,
                                         {plan, p, view_of<const void*>(filters), rows_of(grad)});
    }
    const Tensor matrix = filters.to(type).flatten(0, 1).t();
    Tensor buffer;
    for_each_chunk(plan, order, [&](const Chunk& chunk) {
      Tensor patches = chunk_rows(buffer, chunk, matrix.size(1), matrix.options());
      at::mm_out(patches, load_chunk(context, geometry.view, chunk, grad, type), matrix);
      p.chunk = chunk, p.patch_gradients = patches.const_data_ptr();
      edge_gradients(context, p);
    });
  });
}

void run_windows(const Convolution& c, FilterOptions options,
                 const std::array<Tensor, 3>& results) {
  Launcher launcher(c.features.device());
  const OwnedGeometry geometry(c, options, at::kDouble);
  for (const auto value : {kWindow, kWindowByPosition, kWindowByExtents}) {
    if (!results[value].defined()) continue;
    launcher([&](const auto& context) {
      edge_values(context, {geometry.view, static_cast<EdgeValueParams::Value>(value),
                            results[value].data_ptr()});
    });
  }
}

}  // namespace torch_ops::continuous_conv
