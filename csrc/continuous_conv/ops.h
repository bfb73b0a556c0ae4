// The convolution's internal operators, of which the public ones and all gradients are made.
//
// sum(grad * output) is linear in each of three operands: grad, features and filters. Its
// derivatives by them are the output, the features' gradient and the filters' gradient, and each
// needs only the other two operands. One operator computes any of the three, so its own gradients
// are further calls of it.
#pragma once

#include <array>
#include <string>

#include "common/autograd.h"
#include "common/checks.h"
#include "continuous_conv/kernels.h"
#include "neighbors/space.h"

namespace torch_ops::continuous_conv {

// The arguments that all three share.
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
  std::string coordinate_mapping;
  std::string interpolation;
  std::optional<std::string> window;
  bool align_corners = false;
  bool transposed = false;
  bool check = false;
  c10::List<bool> wanted;         // by Operand, EdgeGradient or WindowValue
  OptionalTensor period;          // [3], or [B, 3] for a box for each cloud
  OptionalTensor motion;          // [E, 3 motions, 3]: see Geometry
  OptionalTensor out_row_splits;  // [B + 1], with such boxes
  bool spare = false;             // see segments::Edges

  auto fields() {
    return std::tie(grad, features, filters, inp_positions, out_positions, extents, offset, weights,
                    index, row_splits, coordinate_mapping, interpolation, window, align_corners,
                    transposed, check, wanted, period, motion, out_row_splits, spare);
  }

  int motions() const { return !motion ? 0 : motion->sym_size(1) == 3 ? 1 : 2; }

  segments::Edges edges() const { return segments::edges_of(index, row_splits, spare); }

  // These two are for a convolution with a period, and in its type.
  neighbors::Boxes boxes() const { return {edges(), period.value_or(Tensor()), out_row_splits}; }
  Tensor differences() const {
    const at::ScalarType type = period.value_or(Tensor()).scalar_type();
    return neighbors::differences(edges(), inp_positions.detach().to(type),
                                  out_positions.detach().to(type));
  }

  bool has_wide_positions() const {
    return inp_positions.scalar_type() == at::kDouble || out_positions.scalar_type() == at::kDouble;
  }

  // Without what moves or scales the edges within the filter.
  Convolution bare_geometry() const {
    Convolution bare = *this;
    bare.grad = bare.offset = bare.weights = bare.motion = std::nullopt;
    return bare;
  }
};

struct FilterOptions {
  Mapping mapping;
  Interpolation interpolation;
  Window window;
};

// Raises on bad shapes, types and names.
FilterOptions check_convolution(const Convolution& c);

// Filters have their cells first, along any number of axes.
void check_operands(const Tensor& features, const Tensor& filters);
void check_grad(const OptionalTensor& grad, const c10::SymInt& rows, const Tensor& features,
                const Tensor& filters);

// A position, extent, importance or basis beside these features.
void check_real(Arg arg, const Tensor& features);
void check_real_vector(const char* name, const OptionalTensor& vector, const c10::SymInt& size,
                       const Tensor& features);

enum Operand { kGrad, kFeatures, kFilters };
enum EdgeGradient { kByPosition, kByExtents, kByOffset, kByWeights };
enum WindowValue { kWindow, kWindowByPosition, kWindowByExtents };

// Dispatcher calls. A result that is not wanted is undefined.
namespace call {

// The derivatives by the operands. Each has its operand's shape.
std::array<Tensor, 3> convolve(Convolution c, std::array<bool, 3> wanted);

// The derivatives by the geometry, edge by edge: see EdgeGradientParams.
std::array<Tensor, 4> edge_gradients(Convolution c, std::array<bool, 4> wanted);

// Each edge's window and its derivatives, in float64: see EdgeValueParams.
std::array<Tensor, 3> windows(Convolution c, std::array<bool, 3> wanted);

}  // namespace call

// The operators return only what is wanted, in order. This puts each in its place.
template <size_t kCount>
std::array<Tensor, kCount> in_places(const Tensors& results, const c10::List<bool>& wanted) {
  std::array<Tensor, kCount> placed;
  for (size_t i = 0, n = 0; i < kCount; ++i) {
    if (wanted[i]) placed[i] = results[n++];
  }
  return placed;
}

template <size_t kCount>
Tensors defined_ones(const std::array<Tensor, kCount>& tensors) {
  Tensors defined;
  std::copy_if(tensors.begin(), tensors.end(), std::back_inserter(defined),
               [](const Tensor& tensor) { return tensor.defined(); });
  return defined;
}

// Adds those in their places that are defined to the tangents of a call's results.
template <size_t kCount>
void add_tangents(Forward& f, const std::array<Tensor, kCount>& parts,
                  const c10::List<bool>& wanted) {
  for (size_t i = 0, result = 0; i < kCount; result += wanted[i++] ? 1 : 0) {
    if (parts[i].defined()) f.add(parts[i], result);
  }
}

}  // namespace torch_ops::continuous_conv
