// The order in which rows are visited. The last bits of a sum over rows depend on it, so it is a
// function of the positions and the extent alone, or of the lists, kept only while they give the
// same keys.
#include <bit>

#include "common/cuda/resort.cuh"
#include "continuous_conv/kernels.h"

namespace torch_ops::continuous_conv {
namespace {

constexpr int kBitsPerAxis = 8;

__device__ double real_at(const void* array, DType dtype, int64_t at) {
  return dtype == DType::Double ? static_cast<const double*>(array)[at]
                                : static_cast<const float*>(array)[at];
}

// The low 8 bits, with two zeros after each.
__device__ uint32_t spread_bits(uint32_t x) {
  x = (x & 0x0f) | (x & 0xf0) << 8;
  x = (x | x << 4) & 0x0c30c3;
  return (x | x << 2) & 0x249249;
}

// A key is a row's place on a Z-order curve over cells of half the first extent. The curve repeats
// in space, so it needs no bounding box; any key is a valid one.
struct CurveKeys {
  OrderParams p;
  uint32_t* keys;

  __device__ uint64_t fingerprint() const {
    // In float32, where a number and a tensor give the same scale.
    const float scale = p.extents != nullptr
                            ? static_cast<float>(2 / real_at(p.extents, p.extents_dtype, 0))
                            : static_cast<float>(p.scale);
    uint64_t sum = 0;
#pragma unroll 4
    for (int64_t i = global_thread_id(); i < p.rows; i += int64_t{gridDim.x} * blockDim.x) {
      uint32_t key = 0;
      for (int a = 0; a < 3; ++a)
        key |=
            spread_bits(__double2ll_rd(real_at(p.positions, p.positions_dtype, 3 * i + a) * scale))
            << a;
      keys[i] = key;
      sum += fingerprint_term(key, i);
    }
    return sum;
  }

  __device__ uint32_t key(uint32_t row) const { return keys[row]; }
  __device__ void finish(const uint32_t* /*sorted*/) const {}
};

// Without positions, a key is the least of a row's first columns. Rows that have it in common are
// neighbours of one point, and so share many others. Four lanes take a row.
struct LeastColumns {
  static constexpr int kLanes = 4, kEach = 12;
  Lists lists;
  uint32_t* keys;

  __device__ uint64_t fingerprint() const {
    uint64_t sum = 0;
    for (int64_t n = global_thread_id(); n - lane_id() < kLanes * lists.rows;
         n += int64_t{gridDim.x} * blockDim.x) {
      const int64_t i = n / kLanes;
      const Row row = i < lists.rows ? lists.row(i) : Row{};
      Indices::Raw columns[kEach] = {};
#pragma unroll
      for (int e = 0; e < kEach; ++e) {
        if (row.size() > 0)
          columns[e] = lists.index.load(lesser(row.begin + e * kLanes + n % kLanes, row.end - 1));
      }
      auto key = static_cast<uint32_t>(lists.columns);
#pragma unroll
      for (const Indices::Raw& column : columns) key = min(key, column.at[0]);
      key = reduce_lanes(key, cg::less<uint32_t>(), kLanes);
      if (i < lists.rows && n % kLanes == 0) keys[i] = key, sum += fingerprint_term(key, i);
    }
    return sum;
  }

  __device__ uint32_t key(uint32_t row) const { return keys[row]; }
  __device__ void finish(const uint32_t* /*sorted*/) const {}
};

}  // namespace

void refresh_order(const CudaContext& context, const OrderParams& p) {
  auto* keys = context.scratch<uint32_t>(2 * p.rows);
  Resort sort{p.fingerprints, p.rows, 3 * kBitsPerAxis, reinterpret_cast<uint32_t*>(p.order),
              keys + p.rows};
  if (p.positions != nullptr) return resort(context, sort, CurveKeys{p, keys});
  sort.bits = std::bit_width<uint32_t>(p.lists.columns | 1);
  resort(context, sort, LeastColumns{p.lists, keys});
}

}  // namespace torch_ops::continuous_conv
