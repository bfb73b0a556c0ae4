// The same edges by column, for use inside CPU and CUDA kernels. The tensors are contiguous.
#pragma once

#include "common/host.h"

namespace torch_ops::segments {

// See InvertParams. Without row_splits there is no index, and no spare room.
struct InvertedLists {
  Tensor index;
  Tensor row_splits;
  Tensor edges;
};

InvertedLists invert_lists(const Tensor& index, const OptionalTensor& row_splits, int64_t columns,
                           bool spare = false);

// Whether a graph's replays are likely to bring new lists, which it then sorts in the fastest way
// at its first use of them, or the same ones. Every other use verifies.
enum class InReplays { Changes, Stays };

// The same, kept with the index: see derived.h. It is for the current stream, and read-only.
InvertedLists kept_inverse(const Tensor& index, const OptionalTensor& row_splits, int64_t columns,
                           bool spare, InReplays lists = InReplays::Changes);

}  // namespace torch_ops::segments
