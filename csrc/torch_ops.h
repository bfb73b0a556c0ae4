// The operators for C++ programs that link libtorch_ops.so, with autograd and autocast. Names,
// shapes and defaults are those of the Python functions.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/version.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

namespace torch_ops {

// Call this once before loading a saved model. It gives the linker a reason to keep the library
// under
// --as-needed, and it throws if the program and the library were compiled for different releases of
// torch. The functions below call it themselves.
[[gnu::visibility("default")]] void initialize(const char* torch_version = TORCH_VERSION);

using OptionalTensor = std::optional<at::Tensor>;

// A tensor, or a number in its place.
struct TensorOrNumber {
  at::Tensor tensor;

  TensorOrNumber(at::Tensor tensor) : tensor(std::move(tensor)) {}
  TensorOrNumber(double number) : tensor(at::scalar_tensor(number, at::kDouble)) {}
  at::Tensor like(const at::Tensor& x) const {
    const bool is_number = tensor.dim() == 0 && tensor.is_cpu();
    return is_number ? tensor.to(x.scalar_type() == at::kDouble ? at::kDouble : at::kFloat)
                     : tensor;
  }
};

// For lists of your own, `{index, row_splits}` will do.
struct Neighbors {
  at::Tensor index, row_splits, distance = {};
  OptionalTensor period = {}, box_splits = {};  // the latter with a period for each cloud
  bool has_capacity = false;
};

struct SearchOptions {
  std::string metric = "L2";
  bool ignore_query_point = false;
  OptionalTensor points_row_splits = {}, queries_row_splits = {}, period = {};
  bool exclude_self = false;
};

struct RadiusOptions {
  std::optional<int64_t> max_neighbors = {};
  bool sort = false;
  std::optional<int64_t> capacity = {};
};

struct ConvolutionOptions {
  // `importance` is that of the input points, or for the transpose of the output points.
  OptionalTensor offset = {}, importance = {}, neighbors_importance = {};
  std::string coordinate_mapping = "ball_to_cube_radial", interpolation = "linear";
  bool align_corners = true, normalize = false;
  std::optional<std::string> window = {};
  bool check = true;
};

struct ProductOptions {
  OptionalTensor c = {};
  int64_t bits = 8;
  std::optional<at::ScalarType> out_dtype = {};
  OptionalTensor a_scale = {}, b_scale = {}, a_zero_point = {}, b_zero_point = {}, bias = {};
  std::optional<int64_t> a_bits = {}, group_size = {}, length = {};
  bool dot = false;
};

struct QuantizeOptions {
  OptionalTensor scale = {}, zero_point = {};
  at::ScalarType dtype = at::kChar;
  int64_t bits = 8;
  std::string per = "row";
  std::optional<int64_t> group_size = {};
};

namespace detail {

// With all arguments of the schema.
template <size_t kResults = 1, class... Arguments>
auto call(const char* name, const Arguments&... arguments) {
  initialize();
  torch::jit::Stack stack{c10::IValue(arguments)...};
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  if constexpr (kResults == 1) {
    return stack[0].toTensor();
  } else {
    std::array<at::Tensor, kResults> results;
    for (size_t n = 0; n < kResults; ++n) results[n] = stack[n].toTensor();
    return results;
  }
}

inline Neighbors found(const std::array<at::Tensor, 3>& lists, const SearchOptions& o,
                       bool has_capacity) {
  const bool has_boxes = o.period && o.period->dim() == 2;
  return {
      lists[1],    lists[2], lists[0], o.period, has_boxes ? o.queries_row_splits : std::nullopt,
      has_capacity};
}

inline at::Tensor convolve(const char* name, const at::Tensor& features, const at::Tensor& filters,
                           const at::Tensor& inp_positions, const at::Tensor& out_positions,
                           const TensorOrNumber& extents, const Neighbors& near,
                           const ConvolutionOptions& o) {
  return call(name, features, filters, inp_positions, out_positions, extents.like(features),
              near.index, near.row_splits, o.offset, o.importance, o.neighbors_importance,
              o.coordinate_mapping, o.interpolation, o.align_corners, o.normalize, o.window,
              o.check, near.period, near.box_splits, near.has_capacity);
}

}  // namespace detail

inline Neighbors radius_search(const at::Tensor& points, const at::Tensor& queries,
                               const TensorOrNumber& radius, const SearchOptions& o = {},
                               const RadiusOptions& r = {}) {
  return detail::found(
      detail::call<3>("torch_ops::radius_search", points, queries, radius.like(points), o.metric,
                      o.ignore_query_point, o.points_row_splits, o.queries_row_splits, o.period,
                      r.max_neighbors, r.sort, o.exclude_self, r.capacity),
      o, r.capacity.has_value());
}

inline Neighbors knn_search(const at::Tensor& points, const at::Tensor& queries, int64_t k,
                            const SearchOptions& o = {}) {
  return detail::found(
      detail::call<3>("torch_ops::knn_search", points, queries, k, o.metric, o.ignore_query_point,
                      o.points_row_splits, o.queries_row_splits, o.period, o.exclude_self),
      o, false);
}

// The inverse's index and row splits, and the place of each of its edges in `near`.
inline std::array<at::Tensor, 3> invert_neighbors(const Neighbors& near, int64_t num_points) {
  return detail::call<3>("torch_ops::invert_neighbors", near.index, near.row_splits, num_points,
                         true, near.has_capacity);
}

inline at::Tensor segment_reduce(const at::Tensor& values, const at::Tensor& row_splits,
                                 const std::string& reduce = "sum", bool check = true) {
  return detail::call("torch_ops::segment_reduce", values, row_splits, reduce, check, false);
}

// The index and its row splits.
inline std::array<at::Tensor, 2> farthest_point_sample(const at::Tensor& points, int64_t count,
                                                       const OptionalTensor& row_splits = {},
                                                       int64_t start = 0) {
  return detail::call<2>("torch_ops::farthest_point_sample", points,
                         at::scalar_tensor(count, at::kLong), std::nullopt, row_splits,
                         at::scalar_tensor(start, at::kLong));
}

// The centroids and their row splits, then the members and theirs.
inline std::array<at::Tensor, 4> voxel_downsample(const at::Tensor& points,
                                                  const TensorOrNumber& voxel_size,
                                                  const OptionalTensor& row_splits = {}) {
  return detail::call<4>("torch_ops::voxel_downsample", points, voxel_size.like(points),
                         row_splits);
}

inline at::Tensor continuous_conv(const at::Tensor& features, const at::Tensor& filters,
                                  const at::Tensor& inp_positions, const at::Tensor& out_positions,
                                  const TensorOrNumber& extents, const Neighbors& near,
                                  const ConvolutionOptions& options = {}) {
  return detail::convolve("torch_ops::continuous_conv", features, filters, inp_positions,
                          out_positions, extents, near, options);
}

inline at::Tensor continuous_conv_transpose(const at::Tensor& features, const at::Tensor& filters,
                                            const at::Tensor& inp_positions,
                                            const at::Tensor& out_positions,
                                            const TensorOrNumber& extents, const Neighbors& near,
                                            const ConvolutionOptions& options = {}) {
  return detail::convolve("torch_ops::continuous_conv_transpose", features, filters, inp_positions,
                          out_positions, extents, near, options);
}

inline at::Tensor basis_conv(const at::Tensor& features, const at::Tensor& filters,
                             const at::Tensor& basis, const Neighbors& near, bool check = true) {
  return detail::call("torch_ops::basis_conv", features, filters, basis, near.index,
                      near.row_splits, check, near.has_capacity);
}

inline at::Tensor integral_image(const at::Tensor& image, std::optional<at::ScalarType> dtype = {},
                                 bool pad = false, bool squared = false) {
  return detail::call("torch_ops::integral_image", image, dtype, pad, squared);
}

inline at::Tensor box_sum(const at::Tensor& table, const at::Tensor& boxes, bool check = true,
                          bool padded = false) {
  return detail::call("torch_ops::box_sum", table, boxes, check, padded);
}

inline at::Tensor box_filter(const at::Tensor& image, at::IntArrayRef kernel_size,
                             const std::string& border = "inside") {
  return detail::call("torch_ops::box_filter", image, kernel_size, border);
}

inline at::Tensor csr_spmv(const at::Tensor& crow_indices, const at::Tensor& col_indices,
                           const at::Tensor& values, const at::Tensor& x, bool check = true) {
  return detail::call("torch_ops::csr_spmv", crow_indices, col_indices, values, x, check);
}

inline at::Tensor quantized_inner_product(const at::Tensor& a, const at::Tensor& b,
                                          const ProductOptions& o = {}) {
  return detail::call("torch_ops::quantized_inner_product", a, b, o.c, o.bits, o.out_dtype,
                      o.a_scale, o.b_scale, o.a_zero_point, o.b_zero_point, o.bias, o.a_bits,
                      o.group_size, o.length, o.dot);
}

// nn.QuantizedLinear, from its state. `group_size` is 0 for whole rows.
inline at::Tensor quantized_linear(const at::Tensor& x, const at::Tensor& weight,
                                   const at::Tensor& scale, const OptionalTensor& bias = {},
                                   int64_t bits = 8, int64_t group_size = 0,
                                   const OptionalTensor& zero_point = {}) {
  return detail::call("torch_ops::_quantized_linear", x, weight, scale, bias, bits, group_size,
                      zero_point, false);
}

// The distances and the indices.
inline std::array<at::Tensor, 2> hamming_topk(const at::Tensor& queries, const at::Tensor& database,
                                              int64_t k) {
  return detail::call<2>("torch_ops::hamming_topk", queries, database, k);
}

// The values, the scale and the zero point.
inline std::array<at::Tensor, 3> quantize(const at::Tensor& x, const QuantizeOptions& o = {}) {
  return detail::call<3>("torch_ops::quantize", x, o.scale, o.zero_point, o.dtype, o.bits, o.per,
                         o.group_size);
}

// Without a `group_size`, groups are taken to be equal.
inline at::Tensor dequantize(const at::Tensor& values, const at::Tensor& scale,
                             const OptionalTensor& zero_point = {},
                             std::optional<int64_t> group_size = {}) {
  return detail::call("torch_ops::dequantize", values, scale, zero_point, group_size,
                      scale.scalar_type());
}

inline at::Tensor saturate_cast(const at::Tensor& x, at::ScalarType dtype) {
  return detail::call("torch_ops::saturate_cast", x, dtype);
}

inline at::Tensor pack_bits(const at::Tensor& x, const std::string& bitorder = "big") {
  return detail::call("torch_ops::pack_bits", x, bitorder);
}

inline at::Tensor unpack_bits(const at::Tensor& packed, std::optional<int64_t> length = {},
                              const std::string& bitorder = "big") {
  return detail::call("torch_ops::unpack_bits", packed, length, bitorder);
}

inline at::Tensor pack_int4(const at::Tensor& x) {
  return detail::call("torch_ops::pack_int4", x);
}

inline at::Tensor unpack_int4(const at::Tensor& packed, std::optional<int64_t> length = {}) {
  return detail::call("torch_ops::unpack_int4", packed, length);
}

}  // namespace torch_ops
