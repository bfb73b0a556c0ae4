// Runs a checked convolution on its device. Results are allocated and contiguous, or undefined.
#pragma once

#include "continuous_conv/geometry.h"

namespace torch_ops::continuous_conv {

struct Operands {
  Tensor grad;  // may be undefined
  Tensor features;
  Tensor filters;  // [cells, Cin, Cout], as their gradient
};

// It may leave the geometry inverted.
void run_convolution(OwnedGeometry& geometry, const Operands& c,
                     const std::array<Tensor, 3>& results);
void run_edge_gradients(OwnedGeometry& geometry, const Operands& c,
                        const std::array<Tensor, 4>& results);
void run_windows(const Convolution& c, FilterOptions options, const std::array<Tensor, 3>& results);

}  // namespace torch_ops::continuous_conv
