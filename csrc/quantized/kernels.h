// Inner products of 8-, 4- and 1-bit rows, the nearest binary codes, and quantizing activations.
#pragma once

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

// values = round(x / scale) + zero point, clamped. NaN counts as 0.
struct Rounding {
  DType dtype;
  const void* x;  // [rows, length]
  int64_t rows, length;
  int64_t group;  // at least 1
  // Of the type that x is computed in. Where one is absent, its number counts.
  PerRow scales, zero_points;
  double scale, zero_point;
  int low, high;
  bool is_signed;
  uint8_t* values;
  // Null, or the first group whose scale is 0 or not finite. Its values are their type's minimum.
  int64_t* fault;
};

void round_values(const CpuContext&, const Rounding&);
void round_values(const CudaContext&, const Rounding&);
void inner_products(const CpuContext&, const InnerProducts&, const Plan&);
void inner_products(const CudaContext&, const InnerProducts&, const Plan&);
void nearest_codes(const CpuContext&, const NearestCodes&);
void nearest_codes(const CudaContext&, const NearestCodes&);
void quantize_rows(const CpuContext&, const RowQuantization&);
void quantize_rows(const CudaContext&, const RowQuantization&);

}  // namespace torch_ops::quantized
