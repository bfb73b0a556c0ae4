// Inverts a neighbour list with a stable radix sort of its edges by column.
#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "common/cuda/launch.cuh"
#include "segments/kernels.h"

namespace torch_ops::segments {

void invert(const CudaContext& context, const InvertParams& p) {
  // An edge travels as its row and its place in that row, so that the row needs no random read
  // later.
  constexpr int kPlaceBits = 33;
  constexpr uint64_t kInvalid = ~uint64_t{0};
  const int64_t count = p.lists.entries;

  // The outputs serve as the sort's second buffers.
  cub::DoubleBuffer<uint32_t> columns(
      context.scratch<uint32_t>(count),
      p.rows != nullptr ? reinterpret_cast<uint32_t*>(p.rows) : context.scratch<uint32_t>(count));
  cub::DoubleBuffer<uint64_t> edges(context.scratch<uint64_t>(count),
                                    reinterpret_cast<uint64_t*>(p.edges));

  for_each(context, count,
           [p, columns = columns.Current(), edges = edges.Current()] __device__(int64_t k) {
             const int64_t i = p.rows != nullptr ? p.lists.row_of(k) : 0;
             const int64_t j = p.lists.column(k);
             const bool valid = i >= 0 && j >= 0;
             columns[k] = valid ? j : p.lists.columns - 1;
             edges[k] = !valid ? kInvalid
                        : p.rows == nullptr
                            ? k
                            : static_cast<uint64_t>(i) << kPlaceBits | (k - p.lists.splits[i]);
           });

  const int bits = std::bit_width(static_cast<uint64_t>(p.lists.columns));
  run_cub(context, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, columns, edges, count, 0, bits,
                                           context.stream);
  });

  for_each(context, p.lists.columns + 1, [p, columns = columns.Current()] __device__(int64_t j) {
    int64_t low = 0;
    for (int64_t high = p.lists.entries; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (columns[middle] < j) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    p.row_splits[j] = low;
  });

  for_each(context, count, [p, edges = edges.Current()] __device__(int64_t k) {
    const uint64_t edge = edges[k];
    if (p.rows == nullptr) {
      p.edges[k] = static_cast<int64_t>(edge);
      return;
    }
    const int64_t i = edge == kInvalid ? -1 : static_cast<int64_t>(edge >> kPlaceBits);
    p.rows[k] = static_cast<int32_t>(i);
    const auto place = static_cast<int64_t>(edge & ((uint64_t{1} << kPlaceBits) - 1));
    p.edges[k] = i < 0 ? -1 : p.lists.splits[i] + place;
  });
}

}  // namespace torch_ops::segments
