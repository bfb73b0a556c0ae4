// Inner products of 8-, 4- and 1-bit rows, the nearest binary codes, and quantizing activations.
#pragma once

#include <variant>

#include "common/context.h"
#include "common/lists.h"
#include "quantized/plan.h"

namespace torch_ops::quantized {

// One value for all rows, for each row, or for each group of each row. Absent if data is null.
struct PerRow {
  const void* data = nullptr;
  int64_t row_stride = 0;
  int64_t group_stride = 0;

  template <class T>
  TORCH_OPS_HD T at(int64_t row, int64_t group, T absent) const {
    return data == nullptr ? absent
                           : static_cast<const T*>(data)[row * row_stride + group * group_stride];
  }
};

// Rows of packed integers: bytes, nibbles with the first one low, or bits with the first one high.
struct PackedRows {
  const uint8_t* data;
  int64_t rows;
  int64_t stride;  // in bytes
  int bits;
  bool is_signed;
  PerRow zero_points;  // bytes, signed or not as the values are

  // Not for single bits.
  TORCH_OPS_HD int value(int64_t row, int64_t k) const {
    const int raw =
        bits == 8 ? data[row * stride + k] : data[row * stride + k / 2] >> (k % 2 * 4) & 15;
    const int sign = is_signed ? 1 << (bits - 1) : 0;
    return (raw ^ sign) - sign;
  }

  TORCH_OPS_HD int zero_point(int64_t row, int64_t group) const {
    const int sign = is_signed ? 128 : 0;
    return (zero_points.at<uint8_t>(row, group, 0) ^ sign) - sign;
  }
};

// out[m, n] = (c[m, n] + sum) a_scale[m] b_scale[n] + bias[n], rounded and saturated.
struct Output {
  DType dtype;
  void* data;  // [a.rows, columns]
  int64_t columns;
  Indices c;  // may be null, and may be `data` itself
  int64_t c_row_stride;
  int64_t c_column_stride;
  bool wide;  // whether the three below are float64 or float32
  PerRow a_scale;
  PerRow b_scale;
  PerRow bias;

  TORCH_OPS_HD bool is_scaled() const {
    return a_scale.data != nullptr || b_scale.data != nullptr || bias.data != nullptr;
  }
};

// Sums of this many products fit in int32, whatever the zero points.
constexpr int64_t kLongestSum = 1 << 15;
constexpr int64_t kLongestBitSum = 1 << 28;

// Both have rows. For bits the sum is the number that differ, or with `dot` their product as +-1.
struct InnerProducts {
  PackedRows a;
  PackedRows b;
  int64_t length;  // at most the above, unless there are groups
  int64_t group;   // 0, or the size of the groups that have their own b_scale and b's zero points.
                   // Then b has 4 bits, and there is no c.
  bool dot;
  Output out;
};

// 0 < k <= database.rows, and there are queries. Results are by distance and then by index, or by
// index alone if k > kLongestSorted.
constexpr int64_t kLongestSorted = 1024;
struct NearestCodes {
  PackedRows queries;
  PackedRows database;
  int64_t bytes;
  int64_t k;
  int32_t* distances;  // [queries, k]
  int64_t* indices;
};

// scales = each row's largest magnitude / 127, or NaN; values = x / scale, rounded.
struct RowQuantization {
  DType dtype;
  const void* x;  // [rows, length]
  int64_t rows;
  int64_t length;
  int8_t* values;
  void* scales;  // [rows], of the type that x is computed in
};

// out = x ((weight - zero points) scales)^T + bias, with x and out in floats. All is contiguous.
struct WeightProduct {
  DType dtype;    // not float64
  const void* x;  // [rows, length]
  int64_t rows, length;
  PackedRows weight;  // signed; its zero points are not used
  int group_shift;    // value k of a row is in group k >> this, which is 5 to 8, or 31
  int64_t groups;
  const float* scales;        // [weight.rows, groups]
  const int8_t* zero_points;  // likewise, or null
  DType bias_type;
  const void* bias;  // [weight.rows], or null
  void* out;         // [rows, weight.rows]

  TORCH_OPS_HD float bias_at(int64_t n) const {
    if (bias == nullptr) return 0;
    if (bias_type == DType::Half) return widen(static_cast<const Half*>(bias)[n]);
    if (bias_type == DType::BFloat16) return widen(static_cast<const BFloat16*>(bias)[n]);
    return static_cast<const float*>(bias)[n];
  }
};

// A conversion of each row of a matrix into one of another, which is contiguous. Lengths count
// values, of which an element may hold several.
struct Matrices {
  DType from_type, to_type;
  const void* from;
  int64_t stride;  // in elements
  void* to;
  int64_t rows, length;
  int64_t group;  // at least 1, and whole elements unless it is the length
};

// A scale or zero point in the type that the floats are computed in, or else a number.
struct GroupValues {
  PerRow values;
  double number;

  template <class A>
  TORCH_OPS_HD A at(int64_t row, int64_t group) const {
    return values.at<A>(row, group, static_cast<A>(number));
  }
};

// to = round(from / scale) + zero point, clamped. NaN counts as 0.
struct Rounding {
  GroupValues scales, zero_points;
  int low, high;
  // Null, or the first group whose scale is 0 or not finite. Its values are their type's minimum.
  int64_t* fault;
};

// to = (from - zero point) scale
struct Dequantizing {
  GroupValues scales, zero_points;
  int bits;
};

// Clamps, and truncates toward zero. NaN becomes 0.
struct Saturating {};

// To or from bits, which tell whether a value is positive, or nibbles.
struct Packing {
  int bits;
  bool unpacks;
  bool is_little;  // whether the first bit is a byte's lowest
  // Null, or set to 0 if a value does not fit in a nibble. Its byte is its type's minimum.
  int64_t* fault;
};

using Conversion = std::variant<Rounding, Dequantizing, Saturating, Packing>;

// For each group of `x`, the least scale that clamps nothing, and the zero point. They are in the
// type that x is computed in, and in x.to_type, [rows, groups].
struct ScaleDerivation {
  Matrices x;  // `to` takes the zero points
  int high;
  void* scales;
};

void convert(const CpuContext&, const Matrices&, const Conversion&);
void convert(const CudaContext&, const Matrices&, const Conversion&);
void derive_scales(const CpuContext&, const ScaleDerivation&);
void derive_scales(const CudaContext&, const ScaleDerivation&);
void weight_product(const CpuContext&, const WeightProduct&, const LayerPlan&);
void weight_product(const CudaContext&, const WeightProduct&, const LayerPlan&);
void inner_products(const CpuContext&, const InnerProducts&, const Plan&);
void inner_products(const CudaContext&, const InnerProducts&, const Plan&);
void nearest_codes(const CpuContext&, const NearestCodes&);
void nearest_codes(const CudaContext&, const NearestCodes&);
void quantize_rows(const CpuContext&, const RowQuantization&);
void quantize_rows(const CudaContext&, const RowQuantization&);

}  // namespace torch_ops::quantized
