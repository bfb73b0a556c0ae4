// The format that plan_slices.cu writes and slices.cu reads.
#pragma once

#include "common/cuda.cuh"
#include "csr_spmv/cuda/launchers.h"

namespace torch_ops {

// Four warps' float64 values then fit in the shared memory that every GPU gives.
constexpr int kLargestSlice = 1400;

// A lane loads its words a chunk at a time.
constexpr int kWords = 8;
template <class Word>
using Chunk = Pack<Word, kWords>;

template <class Word>
constexpr Word kNoColumn = std::numeric_limits<Word>::max();

}  // namespace torch_ops
