// The convolution's two internal operators, of which the public ones and all gradients are made.
//
// sum(grad * output) is linear in each of three operands: grad, features and filters. Its
// derivatives by them are the output, the features' gradient and the filters' gradient, and each
// needs only the other two operands. One operator computes any of the three, so its own gradients
// are further calls of it.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "common/host.h"

namespace torch_ops::continuous_conv {

// The arguments that both operators share, in the order of their schemas.
struct Convolution {
  OptionalTensor grad;  // [M, Cout]; absent if only the output is wanted
  Tensor features;      // [N, Cin]
  Tensor filters;       // [Kz, Ky, Kx, Cin, Cout]
  Tensor inp_positions;
  Tensor out_positions;
  Tensor extents;
  OptionalTensor offset;
  OptionalTensor weights;  // [E]: all importances and normalisers in one
  Tensor index;
  Tensor row_splits;
  std::string_view coordinate_mapping;
  std::string_view interpolation;
  std::optional<std::string_view> window;
  bool align_corners;
  bool transposed;
  bool check;
  OptionalTensor period;  // [3]
};

enum Operand { kGrad, kFeatures, kFilters };
enum EdgeGradient { kByPosition, kByExtents, kByOffset, kByWeights };
using Operands = std::array<bool, 3>;
using EdgeGradients = std::array<bool, 4>;

// Turns function(Convolution, wanted) into a kernel with the schema's flat arguments.
template <auto kFunction, class Wanted>
std::vector<Tensor> with_flat_arguments(
    const OptionalTensor& grad, const Tensor& features, const Tensor& filters,
    const Tensor& inp_positions, const Tensor& out_positions, const Tensor& extents,
    const OptionalTensor& offset, const OptionalTensor& weights, const Tensor& index,
    const Tensor& row_splits, std::string_view coordinate_mapping, std::string_view interpolation,
    std::optional<std::string_view> window, bool align_corners, bool transposed, bool check,
    Wanted wanted, const OptionalTensor& period) {
  return kFunction({grad, features, filters, inp_positions, out_positions, extents, offset, weights,
                    index, row_splits, coordinate_mapping, interpolation, window, align_corners,
                    transposed, check, period},
                   wanted);
}

// Dispatcher calls. Both return only what is wanted, in order.
namespace call {

// The derivatives by the operands. Each has its operand's shape.
std::vector<Tensor> convolve(const Convolution& c, Operands wanted);

// The derivatives by the geometry, edge by edge: see EdgeGradientParams.
std::vector<Tensor> convolve_edge_gradients(const Convolution& c, EdgeGradients wanted);

}  // namespace call
}  // namespace torch_ops::continuous_conv
