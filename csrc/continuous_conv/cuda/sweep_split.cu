// A sweep with float32 patches on Hopper: chunks of patches in memory, and split_product.cuh.
#include "continuous_conv/cuda/split_product.cuh"
#include "continuous_conv/kernels.h"

namespace torch_ops::continuous_conv {
namespace {

static_assert(split::kRows == kSplitRows && split::kColumns == kSplitColumns);

__device__ float sum_splits(const split::Product& p, int64_t at) {
  float sum = 0;

#pragma unroll 8
  for (int s = 0; s < p.splits; ++s) sum += p.out[s * p.rows * p.columns + at];
  return sum;
}

template <class Body>
__global__ void after_product_kernel(int64_t count, Body body) {
  wait_for_predecessor();
  start_dependents();
  if (const int64_t at = global_thread_id(); at < count) body(at);
}

// A for_each whose launch overlaps the product, which counts on a small cloud.
template <class Body>
void after_product(const CudaContext& context, int64_t count, const Body& body) {
  launch_dependent(context, after_product_kernel<Body>, {ceil_div(count, 256), 256}, count, body);
}

template <class T>
struct SplitSweep {
  const CudaContext& context;
  const SweepParams& p;
  int64_t width;
  int64_t length;  // of a patch
  float* patches;

  split::Parts* split_filters() const {
    auto* parts = context.scratch<split::Parts>(split::count_parts(length, p.outputs));
    split::split_operand(
        context, length, p.outputs, parts,
        [filters = p.filters, width = static_cast<int>(width),
         channels = p.column_values.channels] __device__(int64_t k, int64_t column) {
          const int cell = static_cast<int>(k) / width, channel = static_cast<int>(k) % width;
          return channel < channels ? widen(filters.at<const T>(cell, channel, column)) : 0;
        });
    return parts;
  }

  void store_row_results(const Chunk& chunk, const split::Parts* filters, float* sums) const {
    const int splits = split::count_splits(context, chunk.size, length, p.outputs);
    split::Product product{chunk.size, length, p.outputs, filters, splits, sums, nullptr};
    T* out = static_cast<T*>(p.row_result);
    if constexpr (std::is_same_v<T, float>) {
      if (splits == 1) {
        product.order = chunk.order != nullptr ? chunk.order + chunk.first : nullptr;
        product.out = chunk.order != nullptr ? out : out + chunk.first * p.outputs;
        return split::multiply<false>(context, patches, product);
      }
    }
    split::multiply<false>(context, patches, product);
    store_sums(product, chunk, out);
  }

  void store_sums(const split::Product& product, const Chunk& chunk, T* out) const {
    after_product(context, product.rows * product.columns, [=] __device__(int64_t at) {
      const int64_t n = at / product.columns;
      out[(chunk[n] - n) * product.columns + at] = T(sum_splits(product, at));
    });
  }

  // `totals`, [length, outputs], carries the sum from chunk to chunk.
  void add_filter_result(const Chunk& chunk, split::Parts* parts, float* sums,
                         float* totals) const {
    // The values of a row without edges reach no result, so a NaN among them must not either.
    split::split_operand(
        context, chunk.size, p.outputs, parts,
        [chunk, rows = RowSplits(p.geometry.lists), outputs = p.outputs,
         values = static_cast<const T*>(p.row_values)] __device__(int64_t n, int64_t column) {
          const int64_t i = chunk[n];
          const float value = widen(values[i * outputs + column]);
          return rows.row(i).size() > 0 ? value : 0;
        });
    const int splits = split::count_splits(context, length, chunk.size, p.outputs);
    const split::Product product{length, chunk.size, p.outputs, parts, splits, sums, nullptr};
    split::multiply<true>(context, patches, product);
    const bool is_last = chunk.first + chunk.size == p.geometry.lists.rows;
    after_product(context, length * p.outputs,
                  [=, out = p.filter_result, width = width,
                   channels = p.column_values.channels] __device__(int64_t at) {
                    const float total =
                        sum_splits(product, at) + (chunk.first > 0 ? totals[at] : 0);
                    const int64_t k = at / product.columns;
                    if (!is_last) totals[at] = total;
                    if (is_last && k % width < channels)
                      out.at<T>(k / width, k % width, at % product.columns) = T(total);
                  });
  }
};

}  // namespace

void split_sweep(const CudaContext& context, const SweepParams& p,
                 PointRows<const void*> features) {
  const int64_t rows = p.geometry.lists.rows;
  const int64_t length = p.geometry.cells() * features.channels;
  const int64_t size = p.plan.chunk_rows;
  const bool by_filter = p.filter_result.data != nullptr;

  auto* patches = context.scratch<float>(size * length);
  // A product is split only as far as gives each multiprocessor one tile.
  auto* sums = context.scratch<float>(
      greater(greater(size, by_filter ? length : 0) * p.outputs,
              int64_t{context.chip.multiprocessors} * split::kRows * split::kColumns));
  auto* values =
      by_filter ? context.scratch<split::Parts>(split::count_parts(size, p.outputs)) : nullptr;
  auto* totals = by_filter && size < rows ? context.scratch<float>(length * p.outputs) : nullptr;
  dispatch<Half, BFloat16, float>(p.column_values.dtype, [&]<class T>(T) {
    const SplitSweep<T> sweep{context, p, features.channels, length, patches};
    const split::Parts* filters = nullptr;
    for (int64_t first = 0; first < rows; first += size) {
      const Chunk chunk{p.order, first, lesser(size, rows - first)};
      build_patches(context,
                    {p.geometry, chunk, features, p.plan.layout, p.plan.patches.kernel, patches});
      if (p.row_result != nullptr) {
        if (first == 0) filters = sweep.split_filters();
        sweep.store_row_results(chunk, filters, sums);
      }
      if (by_filter) sweep.add_filter_result(chunk, values, sums, totals);
    }
  });
}

}  // namespace torch_ops::continuous_conv
