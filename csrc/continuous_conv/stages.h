// Runs a checked convolution on its device.
#pragma once

#include "continuous_conv/ops.h"

namespace torch_ops::continuous_conv {

// These fill the results that are defined, which are contiguous.
void run_convolution(const Convolution& c, FilterOptions options,
                     const std::array<Tensor, 3>& results);
void run_edge_gradients(const Convolution& c, FilterOptions options,
                        const std::array<Tensor, 4>& results);
void run_windows(const Convolution& c, FilterOptions options, const std::array<Tensor, 3>& results);

}  // namespace torch_ops::continuous_conv
