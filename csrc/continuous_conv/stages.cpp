// Cuts the rows into chunks, and runs a kernel and a matrix product on each. The patches of one
// chunk are all the scratch memory that grows with the channels.
#include "continuous_conv/stages.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>

#include "neighbors/cache.h"

namespace torch_ops::continuous_conv {
namespace {

template <class Context>
constexpr bool kOnGpu = std::is_same_v<Context, CudaContext>;

// Below this the features fit in L2 whatever their order.
constexpr int64_t kOrderRowsFrom = 1 << 16;

// The edges by output point, with the tensors that the view borrows from.
struct OwnedGeometry {
  Tensor index;
  Tensor row_splits;
  std::vector<Tensor> owned;
  Geometry view{};
  bool is_inverted = false;

  OwnedGeometry(const Convolution& c, FilterOptions options)
      : index(c.index.contiguous()), row_splits(c.row_splits.contiguous()) {
    const at::ScalarType type = accumulation_type(c.features.scalar_type());
    const auto real = [&](const OptionalTensor& tensor) -> const void* {
      return tensor ? owned.emplace_back(tensor->to(type).contiguous()).const_data_ptr() : nullptr;
    };
    const auto cells = [&](int axis) { return static_cast<int>(c.filters.size(axis)); };
    const bool number = is_number(c.extents);
    const double extent = number ? c.extents.item<double>() : 1;
    const int axes = c.extents.dim() == 2 ? static_cast<int>(c.extents.size(1)) : 1;
    view = {.lists = lists_of(index, row_splits, c.features.size(0)),
            .row_positions = real(c.out_positions),
            .column_positions = real(c.inp_positions),
            .transposed = c.transposed,
            .scale = type == at::kFloat ? 2 / static_cast<float>(extent) : 2 / extent,
            .extents = number ? nullptr : real(c.extents),
            .extents_point_stride = c.extents.numel() > axes ? axes : 0,
            .extents_axis_stride = axes == 3 && c.extents.numel() > 0 ? 1 : 0,
            .period = real(c.period),
            .offset = c.align_corners ? nullptr : real(c.offset),
            .weights = real(c.weights),
            .weight_order = nullptr,
            .size = {cells(2), cells(1), cells(0)},
            .mapping = options.mapping,
            .interpolation = options.interpolation,
            .window = options.window,
            .align_corners = c.align_corners,
            .axes = {}};
    const float border = options.interpolation == Interpolation::LinearBorder ? 1 : 0;
    for (int a = 0; a < 3; ++a) {
      const auto last = static_cast<float>(view.size[a] - 1);
      view.axes[a] = {(c.align_corners ? last : last + 1) / 2, last / 2, -border, last + border};
    }
  }

  // From here on the view has the edges by input point.
  void invert() {
    const segments::InvertedLists inverse =
        neighbors::remembered_inverse(index, row_splits, view.lists.columns);
    owned.insert(owned.end(), {inverse.index, inverse.row_splits, inverse.edges});
    view.lists = lists_of(inverse.index, inverse.row_splits, view.lists.rows);
    view.weight_order = inverse.edges.const_data_ptr<int64_t>();
    view.transposed = !view.transposed;
    std::swap(view.row_positions, view.column_positions);
    is_inverted = true;
  }

  // In which to visit the view's rows. Null where sorting costs more than it saves.
  template <class Context>
  const int32_t* order(const Context& context, DType dtype) {
    if constexpr (kOnGpu<Context>) {
      const int64_t rows = view.lists.rows;
      if (rows < kOrderRowsFrom || view.lists.entries < 2 * rows) return nullptr;
      owned.push_back(neighbors::remembered_order(index, row_splits, is_inverted, rows, [&] {
        Tensor order = at::empty({rows}, index.options().dtype(at::kInt));
        spatial_order(context, view, dtype, order.data_ptr<int32_t>());
        return order;
      }));
      return owned.back().const_data_ptr<int32_t>();
    }
    return nullptr;
  }
};

PointRows<const void*> rows_of(const Tensor& matrix) {
  return {dtype_of(matrix), matrix.size(1), matrix.const_data_ptr()};
}

// Calls body(chunk) for all rows, given the scratch memory that each takes.
template <class Context, class Body>
void for_each_chunk(const Context& context, const Geometry& geometry, const int32_t* order,
                    int64_t row_bytes, const Body& body) {
  int64_t size = std::max<int64_t>(1, chunk_bytes(context) / row_bytes);
  if constexpr (kOnGpu<Context>) {
    // The matrix product's tiles of 128 rows then come out even over the multiprocessors.
    const int64_t wave = int64_t{128} * context.chip.multiprocessors;
    if (size > wave) size -= size % wave;
  }
  for (int64_t first = 0; first < geometry.lists.rows; first += size) {
    body(Chunk{order, first, std::min(size, geometry.lists.rows - first)});
  }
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
  load_rows(context, {geometry.lists, chunk, rows_of(matrix), dtype_of(out), out.data_ptr()});
  return out;
}

// Summed and returned in at least float32, whatever torch's settings allow for bfloat16.
Tensor product(const Tensor& a, const Tensor& b) {
  if (a.scalar_type() != at::kBFloat16) return at::mm(a, b);
  // cuBLAS stores this one through TMA, which initcheck does not count as writing.
  Tensor out = at::zeros({a.size(0), b.size(1)}, a.options().dtype(at::kFloat));
  return at::mm_out(out, a, b, at::kFloat);
}

// One pass over the rows of a geometry, which builds their patches from the columns' values.
struct Sweep {
  Tensor column_values;  // [columns, A]
  Tensor filters;        // [cells, A, B]
  Tensor row_values;     // [rows, B]; needed for filter_result
  Tensor row_result;     // [rows, B] or undefined: patches x filters
  Tensor filter_result;  // [cells, A, B] or undefined: transposed patches x row values
};

template <class Context>
void sweep_by_chunks(const Context& context, const Geometry& geometry, const int32_t* order,
                     const Sweep& s) {
  const Tensor& values = s.column_values;
  const PatchLayout layout = patch_layout(context, dtype_of(values), values.size(1));
  const at::ScalarType type = layout.dtype == dtype_of(values) ? values.scalar_type() : at::kFloat;
  const int64_t length = geometry.cells() * layout.width;
  const int64_t outputs = s.filters.size(2);

  Tensor matrix;
  if (s.row_result.defined()) {
    const int64_t padding = layout.width - values.size(1);
    matrix = padding == 0 ? s.filters : at::constant_pad_nd(s.filters, {0, 0, 0, padding});
    matrix = matrix.to(type).contiguous().view({length, outputs});
  }
  const auto features = patch_features(context, geometry, rows_of(values), layout);

  Tensor buffer;
  Tensor filter_sum;
  const auto bytes = [](int64_t count, at::ScalarType of) {
    return count * static_cast<int64_t>(c10::elementSize(of));
  };
  const int64_t row_bytes = bytes(length, type) + bytes(outputs, accumulation_type(type));
  for_each_chunk(context, geometry, order, row_bytes, [&](const Chunk& chunk) {
    const Tensor patches = chunk_rows(buffer, chunk, length, values.options().dtype(type));
    build_patches(context, {geometry, chunk, features, layout, patches.data_ptr()});
    if (s.row_result.defined()) {
      if (chunk.order == nullptr && accumulation_type(type) == values.scalar_type()) {
        Tensor rows = s.row_result.narrow(0, chunk.first, chunk.size);
        at::mm_out(rows, patches, matrix);
      } else {
        const Tensor rows = product(patches, matrix);
        store_rows(
            context,
            {chunk, rows.const_data_ptr(), {dtype_of(values), outputs, s.row_result.data_ptr()}});
      }
    }
    if (s.filter_result.defined()) {
      const Tensor part =
          product(patches.t(), load_chunk(context, geometry, chunk, s.row_values, type));
      filter_sum = filter_sum.defined() ? filter_sum.add_(part) : part;
    }
  });
  if (s.filter_result.defined()) {
    s.filter_result.copy_(
        filter_sum.view({geometry.cells(), layout.width, outputs}).narrow(1, 0, values.size(1)));
  }
}

// Whether to apply filters [cells, A, B] before the edges: if a column's table is much smaller than
// a row's patch, and all tables together fit in a chunk or in a few words for each edge.
template <class Context>
bool filters_go_first(const Context& context, const Tensor& filters, int64_t rows, int64_t columns,
                      int64_t edges) {
  constexpr int64_t kWidth = TableParams::kWidth;
  return kOnGpu<Context> && filters.scalar_type() != at::kDouble && filters.size(2) <= kWidth &&
         filters.size(1) >= 4 * kWidth && 4 * kWidth * columns <= filters.size(1) * rows &&
         columns <= std::max(chunk_bytes(context), 32 * edges) / (4 * kWidth * filters.size(0));
}

[[maybe_unused]] Tensor table_of(const Sweep& s) {
  const Tensor values = s.column_values.to(at::kFloat);
  const Tensor matrix =
      at::zeros({values.size(1), s.filters.size(0), TableParams::kWidth}, values.options());
  matrix.narrow(2, 0, s.filters.size(2)).copy_(s.filters.transpose(0, 1));
  return at::mm(values, matrix.flatten(1));
}

template <class Pointer>
FilterView<Pointer> view_of(const Tensor& filters) {
  if (!filters.defined()) return {};
  // Unlike data_ptr, this does not make a lazy clone copy itself. Results are never such clones.
  return {const_cast<void*>(filters.const_data_ptr()),
          {filters.stride(0), filters.stride(1), filters.stride(2)}};
}

template <class Context>
void run_sweep(const Context& context, OwnedGeometry& owner, Sweep s) {
  s.column_values = s.column_values.contiguous();
  s.row_values = s.filter_result.defined() ? s.row_values.contiguous() : Tensor();
  const Geometry& geometry = owner.view;
  const DType dtype = dtype_of(s.column_values);
  const int32_t* order = owner.order(context, dtype);
  if constexpr (kOnGpu<Context>) {
    const Lists& lists = geometry.lists;
    const int64_t outputs = s.filters.size(2);
    void* row_result = s.row_result.defined() ? s.row_result.data_ptr() : nullptr;
    if (!s.filter_result.defined() &&
        filters_go_first(context, s.filters, lists.rows, lists.columns, lists.entries)) {
      const Tensor table = table_of(s);
      return sample_table(
          context, {geometry, order, table.const_data_ptr<float>(), {dtype, outputs, row_result}});
    }
    if (try_whole_sweep(context, {geometry, order, rows_of(s.column_values), outputs,
                                  view_of<const void*>(s.filters),
                                  s.row_values.defined() ? s.row_values.const_data_ptr() : nullptr,
                                  row_result, view_of<void*>(s.filter_result)}))
      return;
  }
  sweep_by_chunks(context, geometry, order, s);
}

}  // namespace

void run_convolution(const Convolution& c, FilterOptions options,
                     const std::array<Tensor, 3>& results) {
  Launcher launcher(c.features.device());
  if (c.filters.numel() == 0 || c.out_positions.size(0) == 0) {
    for (const Tensor& result : results) {
      if (result.defined()) result.zero_();
    }
    return;
  }
  OwnedGeometry geometry(c, options);
  const Tensor filters = c.filters.flatten(0, 2);
  const Tensor filter_result =
      results[kFilters].defined() ? results[kFilters].flatten(0, 2) : Tensor();
  const Tensor grad = c.grad.value_or(Tensor());

  // The filters' gradient can come from the patches of either side. It goes with the features'
  // gradient if that builds patches, or where patches of few channels are worth inverting the list.
  // Each sweep has a launcher of its own, which frees its scratch memory.
  const int64_t inputs = c.features.size(0);
  bool by_input = false;
  launcher([&](const auto& context) {
    by_input = inputs > 0 && filter_result.defined() &&
               (results[kFeatures].defined()
                    ? !filters_go_first(context, filters.mT(), inputs, c.out_positions.size(0),
                                        c.index.numel())
                    : !results[kGrad].defined() && 4 * filters.size(2) <= filters.size(1));
  });
  const auto sweep = [&](const Sweep& s) {
    if (!s.row_result.defined() && !s.filter_result.defined()) return;
    Launcher(c.features.device())([&](const auto& context) { run_sweep(context, geometry, s); });
  };
  sweep({c.features, filters, grad, results[kGrad], by_input ? Tensor() : filter_result});
  if (by_input || (inputs > 0 && results[kFeatures].defined())) {
    geometry.invert();
    sweep({grad, filters.mT(), c.features, results[kFeatures],
           by_input ? filter_result.mT() : Tensor()});
  }
}

void run_edge_gradients(const Convolution& c, FilterOptions options,
                        const std::array<Tensor, 4>& results) {
  Launcher launcher(c.features.device());
  // The kernel passes over bad edges, and never meets those of broken rows.
  const bool has_terms = c.filters.numel() > 0;
  for (const Tensor& result : results) {
    if (result.defined()) result.fill_(has_terms ? poison<double>() : 0);
  }
  if (!has_terms || c.index.numel() == 0) return;

  OwnedGeometry geometry(c, options);
  const at::ScalarType type = accumulation_type(c.features.scalar_type());
  const Tensor features = c.features.contiguous();
  const Tensor grad = c.grad.value_or(Tensor()).contiguous();
  const Tensor matrix = c.filters.to(type).flatten(0, 3).t();
  const auto data = [&](EdgeGradient which) {
    return results[which].defined() ? results[which].data_ptr() : nullptr;
  };
  const int64_t row_bytes = (matrix.size(0) + matrix.size(1)) * matrix.element_size();
  launcher([&](const auto& context) {
    Tensor buffer;
    for_each_chunk(
        context, geometry.view, geometry.order(context, dtype_of(features)), row_bytes,
        [&](const Chunk& chunk) {
          Tensor patches = chunk_rows(buffer, chunk, matrix.size(1), matrix.options());
          at::mm_out(patches, load_chunk(context, geometry.view, chunk, grad, type), matrix);
          edge_gradients(context,
                         {geometry.view, chunk, rows_of(features), patches.const_data_ptr(),
                          data(kByPosition), data(kByExtents), data(kByOffset), data(kByWeights)});
        });
  });
}

}  // namespace torch_ops::continuous_conv
