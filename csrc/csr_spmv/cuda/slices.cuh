// The format that plan_slices.cu writes and slices.cu reads.
#pragma once

#include "common/cuda/launch.cuh"
#include "csr_spmv/cuda/launchers.h"

namespace torch_ops::csr_spmv {

// Four warps' float64 values then fit in the shared memory that every GPU gives.
constexpr int kLargestSlice = 1400;

// A lane loads its words a chunk at a time.
constexpr int kWords = 8;

template <class Word>
struct alignas(16) Chunk {
  static constexpr int kBits = 8 * sizeof(Word);
  uint32_t packed[kWords * kBits / 32];

  __device__ uint32_t operator[](int w) const {
    return packed[w * kBits / 32] >> (w * kBits % 32) & (~0U >> (32 - kBits));
  }
  __device__ void set(int w, uint32_t word) { packed[w * kBits / 32] |= word << (w * kBits % 32); }
};

}  // namespace torch_ops::csr_spmv
