// Inverts a neighbour list with a stable radix sort of its edges by column.
#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "common/cuda/resort.cuh"
#include "segments/kernels.h"

namespace torch_ops::segments {
namespace {

// The first of `count` sorted positions whose column(position) is at least j.
template <class Column>
__device__ int64_t first_of_column(int64_t j, int64_t count, const Column& column) {
  int64_t low = 0;
  for (int64_t high = count; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (column(middle) < j) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// For resort. The edges are sorted as 32-bit numbers, and widened at the end.
struct EdgesByColumn {
  InvertParams p;

  __device__ uint64_t fingerprint() const {
    const Lists& lists = p.lists;
    const int64_t splits = p.rows != nullptr ? lists.rows + 1 : 0;
    return fingerprint_words(lists.index.data, lists.entries << lists.index.wide, 0) +
           fingerprint_words(lists.splits.data, splits << lists.splits.wide, kSplitsSalt);
  }

  __device__ uint32_t key(uint32_t edge) const { return p.key(edge, p.lists.column(edge)); }

  __device__ void finish(const uint32_t* sorted) const {
    const int64_t threads = int64_t{gridDim.x} * blockDim.x;
    for (int64_t j = global_thread_id(); j <= p.lists.columns; j += threads)
      p.row_splits[j] =
          p.split(first_of_column(j, p.lists.entries, [&](int64_t k) { return key(sorted[k]); }));
    cg::this_grid().sync();  // the rows take the place of `sorted`
    for (int64_t k = global_thread_id(); k < p.lists.entries; k += threads) {
      const int64_t edge = sorted[k];
      const int64_t i = p.lists.column(edge) < 0 ? -1
                        : p.rows != nullptr      ? p.lists.row_of(edge)
                                                 : 0;
      p.store(k, i, edge);
    }
  }
};

}  // namespace

void refresh_inverse(const CudaContext& context, const InvertParams& p, Fingerprints fingerprints) {
  const int64_t count = p.lists.entries;
  auto* sorted =
      p.rows != nullptr ? reinterpret_cast<uint32_t*>(p.rows) : context.scratch<uint32_t>(count);
  const int bits = std::bit_width(static_cast<uint64_t>(p.lists.columns));
  resort(context, {fingerprints, count, bits, sorted, reinterpret_cast<uint32_t*>(p.edges)},
         EdgesByColumn{p});
}

void invert(const CudaContext& context, const InvertParams& p) {
  // An edge travels with its row, which so needs no random read later.
  constexpr int kEdgeBits = 33;
  constexpr uint64_t kInvalid = ~uint64_t{0};
  const int64_t count = p.lists.entries;
  if (count >> kEdgeBits != 0)
    throw std::length_error("torch_ops: a list of 2^33 edges or more cannot be inverted on a GPU");

  // The outputs serve as the sort's second buffers.
  cub::DoubleBuffer<uint32_t> columns(
      context.scratch<uint32_t>(count),
      p.rows != nullptr ? reinterpret_cast<uint32_t*>(p.rows) : context.scratch<uint32_t>(count));
  cub::DoubleBuffer<uint64_t> edges(context.scratch<uint64_t>(count),
                                    reinterpret_cast<uint64_t*>(p.edges));

  // A thread takes edges that lie a warp apart, and looks for each one's row from the last one on.
  constexpr int kEach = 8;
  for_each(context, ceil_div(count, kEach * kWarp) * kWarp,
           [p, columns = columns.Current(), edges = edges.Current()] __device__(int64_t thread) {
             int64_t i = p.rows != nullptr ? -1 : 0,
                     k = thread / kWarp * kEach * kWarp + thread % kWarp;
             for (int n = 0; n < kEach && k < p.lists.entries; ++n, k += kWarp) {
               const int64_t j = p.lists.column(k);
               if (p.rows != nullptr) i = p.lists.row_of(k, i);
               const bool valid = i >= 0 && j >= 0;
               columns[k] = p.key(k, valid ? j : -1);
               edges[k] = valid ? static_cast<uint64_t>(i) << kEdgeBits | k : kInvalid;
             }
           });

  const int bits = std::bit_width(static_cast<uint64_t>(p.lists.columns));
  run_cub(context, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, columns, edges, count, 0, bits,
                                           context.stream);
  });

  for_each(context, p.lists.columns + 1, [p, columns = columns.Current()] __device__(int64_t j) {
    p.row_splits[j] =
        p.split(first_of_column(j, p.lists.entries, [&](int64_t k) { return columns[k]; }));
  });

  for_each(context, count, [p, edges = edges.Current()] __device__(int64_t k) {
    const uint64_t edge = edges[k];
    if (p.rows == nullptr) {
      p.edges[k] = static_cast<int64_t>(edge);
      return;
    }
    p.store(k, edge == kInvalid ? -1 : static_cast<int64_t>(edge >> kEdgeBits),
            static_cast<int64_t>(edge & ((uint64_t{1} << kEdgeBits) - 1)));
  });
}

}  // namespace torch_ops::segments
