// The filter's gradient: the patches of a chunk, which sweep.cu leaves in memory, times the rows'
// values.
#pragma once

#include "continuous_conv/cuda/fused/patches.cuh"

namespace torch_ops::continuous_conv::fused {

// A patch is a number of lines in Format<parts, 4>. Line 4 v + l / 8 of a slice holds the v-th
// vector of lane l.
struct StoredPatches {
  Fragment* vectors;  // [rows / 16, lines, 16 rows, 8]; null if they are not wanted
  int lines;

  __device__ Fragment* at(uint32_t row, uint32_t line, uint32_t vector) const {
    return vectors +
           ((row / kStep * lines + line) * (kStep * 8) + (first_vector(row % kStep, 4) ^ vector));
  }
};

class FilterGradient {
 public:
  FilterGradient(const CudaContext&, const SweepParams&, int slices);

  void lay_out(const auto& place) {
    place(patches.vectors, steps_ * patches.lines * kStep * 8);
    place(exponents, p_.outputs);
    place(values_, steps_ * output_tiles_ * 4 * p_.plan.fused.parts * kWarp);
    place(sums_, int64_t{splits_} * output_tiles_ * patches.lines * task_sums());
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
