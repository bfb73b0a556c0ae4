// Cuts the rows into chunks, and runs a kernel and a matrix product on each. The patches of one
// chunk are all the scratch memory that grows with the channels.
#include "continuous_conv/stages.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>

#include "segments/ops.h"

namespace torch_ops {
namespace {

// The edges by output point, with the tensors that the view borrows from.
struct OwnedGeometry {
  Tensor index;
  Tensor row_splits;
  std::vector<Tensor> owned;
  Geometry view{};

  OwnedGeometry(const Convolution& c, FilterOptions options)
      : index(c.index.contiguous()), row_splits(c.row_splits.contiguous()) {
    const at::ScalarType type = accumulation_type(c.features.scalar_type());
    const auto real = [&](const OptionalTensor& tensor) -> const void* {
      return tensor ? owned.emplace_back(tensor->to(type).contiguous()).const_data_ptr() : nullptr;
    };
    const auto cells = [&](int axis) { return static_cast<int>(c.filters.size(axis)); };
    const bool number = is_number(c.extents);
    const int axes = c.extents.dim() == 2 ? static_cast<int>(c.extents.size(1)) : 1;
    view = {.lists = lists_of(index, row_splits, c.features.size(0)),
            .row_positions = real(c.out_positions),
            .column_positions = real(c.inp_positions),
            .transposed = c.transposed,
            .extent = number ? c.extents.item<double>() : 0,
            .extents = number ? nullptr : real(c.extents),
            .extents_point_stride = c.extents.numel() > axes ? axes : 0,
            .extents_axis_stride = axes == 3 && c.extents.numel() > 0 ? 1 : 0,
            .offset = c.align_corners ? nullptr : real(c.offset),
            .weights = real(c.weights),
            .weight_order = nullptr,
            .size = {cells(2), cells(1), cells(0)},
            .mapping = options.mapping,
            .interpolation = options.interpolation,
            .window = options.window,
            .align_corners = c.align_corners};
  }

  // From here on the view has the edges by input point.
  void invert() {
    const InvertedLists inverse = invert_lists(index, row_splits, view.lists.columns);
    owned.insert(owned.end(), {inverse.index, inverse.row_splits, inverse.edges});
    view.lists = lists_of(inverse.index, inverse.row_splits, view.lists.rows);
    view.weight_order = inverse.edges.const_data_ptr<int64_t>();
    view.transposed = !view.transposed;
    std::swap(view.row_positions, view.column_positions);
  }
};

PointRows<const void*> rows_of(const Tensor& matrix) {
  return {dtype_of(matrix), matrix.size(1), matrix.const_data_ptr()};
}

// Calls body(chunk) for all rows, given the scratch memory that each takes.
template <class Context, class Body>
void for_each_chunk(const Context& context, const Geometry& geometry, DType dtype,
                    int64_t row_bytes, const Body& body) {
  int64_t size = std::max<int64_t>(1, chunk_bytes(context) / row_bytes);
  if constexpr (std::is_same_v<Context, CudaContext>) {
    // The matrix product's tiles of 128 rows then come out even over the multiprocessors.
    const int64_t wave = int64_t{128} * context.multiprocessors;
    if (size > wave) size -= size % wave;
  }
  const int32_t* order = spatial_order(context, geometry, dtype);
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
  // cuBLAS stores this one through the copy engine, which initcheck does not count as writing.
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
void run_sweep(const Context& context, const Geometry& geometry, const Sweep& s) {
  const Tensor values = s.column_values.contiguous();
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
  const Tensor row_values = s.filter_result.defined() ? s.row_values.contiguous() : Tensor();

  Tensor buffer;
  Tensor filter_sum;
  const auto bytes = [](int64_t count, at::ScalarType of) {
    return count * static_cast<int64_t>(c10::elementSize(of));
  };
  const int64_t row_bytes = bytes(length, type) + bytes(outputs, accumulation_type(type));
  for_each_chunk(context, geometry, dtype_of(values), row_bytes, [&](const Chunk& chunk) {
    const Tensor patches = chunk_rows(buffer, chunk, length, values.options().dtype(type));
    build_patches(context, {geometry, chunk, rows_of(values), layout, patches.data_ptr()});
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
          product(patches.t(), load_chunk(context, geometry, chunk, row_values, type));
      filter_sum = filter_sum.defined() ? filter_sum.add_(part) : part;
    }
  });
  if (s.filter_result.defined()) {
    s.filter_result.copy_(
        filter_sum.view({geometry.cells(), layout.width, outputs}).narrow(1, 0, values.size(1)));
  }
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
  // gradient if there is one, or where patches of few channels are worth inverting the list.
  const bool has_inputs = c.features.size(0) > 0;
  const bool narrow_grad = filter_result.defined() && !results[kGrad].defined() &&
                           4 * filters.size(2) <= filters.size(1);
  const bool by_input = has_inputs && (results[kFeatures].defined() || narrow_grad);
  launcher([&](const auto& context) {
    if (results[kGrad].defined() || (filter_result.defined() && !by_input)) {
      run_sweep(context, geometry.view,
                {c.features, filters, grad, results[kGrad], by_input ? Tensor() : filter_result});
    }
    if (by_input) {
      geometry.invert();
      run_sweep(context, geometry.view,
                {grad, filters.mT(), c.features, results[kFeatures],
                 filter_result.defined() ? filter_result.mT() : Tensor()});
    }
  });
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

  const OwnedGeometry geometry(c, options);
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
    for_each_chunk(context, geometry.view, dtype_of(features), row_bytes, [&](const Chunk& chunk) {
      Tensor patches = chunk_rows(buffer, chunk, matrix.size(1), matrix.options());
      at::mm_out(patches, load_chunk(context, geometry.view, chunk, grad, type), matrix);
      edge_gradients(context,
                     {geometry.view, chunk, rows_of(features), patches.const_data_ptr(),
                      data(kByPosition), data(kByExtents), data(kByOffset), data(kByWeights)});
    });
  });
}

}  // namespace torch_ops
