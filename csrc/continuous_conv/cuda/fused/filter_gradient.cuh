// The filter's gradient: the patches of a chunk, which sweep.cu leaves in memory, times the rows'
// values.
#pragma once

#include "continuous_conv/cuda/fused/patches.cuh"
#include "continuous_conv/cuda/fused/product.cuh"

namespace torch_ops::continuous_conv::fused {

// A copy of the panels of product.cuh, those of all slices.
struct StoredPatches {
  char* bytes;  // [blocks, panels, block_rows, 128]; null if they are not wanted
  int panels;
  int block_rows;
  float inverse_rows;

  __device__ char* at(int panel, int row) const {
    const int block = Tiling::quotient(row / kStep, kStep * inverse_rows);
    return bytes + static_cast<uint32_t>((block * (panels - 1) + panel) * block_rows + row) *
                       size_t{kLineBytes};
  }
};

class FilterGradient {
 public:
  FilterGradient(const CudaContext&, const SweepParams&, int slices);

  void lay_out(const auto& place) {
    place(patches.bytes, patches.panels * steps_ * kStep * kLineBytes);

    place(values_, steps_ * output_tiles_ * 4 * p_.plan.fused.parts * kWarp);
    place(sums_, int64_t{splits_} * output_tiles_ * patches.panels * task_sums());
  }

  // Between map_edges and the first chunk.
  void find_exponents(const MappedEdges&) const;
  // After the sweep of items [first, first + size).
  void add(const MappedEdges&, int64_t first, int64_t size) const;
  void store(const MappedEdges&, const ScaledPoints&) const;

  StoredPatches patches{};
  int32_t* exponents = nullptr;  // [outputs]: the greatest of a row's value and its patch together

 private:
  int task_sums() const { return 64 * 64 / p_.plan.fused.parts; }

  const CudaContext& context_;
  const SweepParams& p_;
  int64_t steps_;  // of 16 rows, in a chunk
  int output_tiles_;
  int splits_;
  Fragment* values_ = nullptr;  // [steps, output tiles, 4, parts, 32 lanes]: a chunk's, transposed
  float* sums_ = nullptr;       // [splits, output tiles, lines], each as its warp holds them
};

}  // namespace torch_ops::continuous_conv::fused
