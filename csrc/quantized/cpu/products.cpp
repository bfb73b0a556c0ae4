// A thread takes a tile of the output. It widens a stretch of its rows to int16, less their zero
// points, where products are exact: the multiply-add of bytes would saturate.
#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "common/cpu/parallel.h"
#include "quantized/output.h"

namespace torch_ops::quantized {
namespace {

constexpr int64_t kTileA = 96;
constexpr int64_t kTileB = 48;
constexpr int64_t kStretch = 2048;
constexpr int64_t kLanes = 32;  // a stretch is padded with zeros to whole vectors

struct Tile {
  int64_t m, rows;
  int64_t n, columns;
};

// out: [count, padded]
void widen_rows(const PackedRows x, int64_t first_row, int64_t count, int64_t first, int64_t length,
                int64_t group, int64_t padded, int16_t* __restrict out) {
  const int sign = x.is_signed ? 1 << (x.bits - 1) : 0;
  for (int64_t row = first_row; row < first_row + count; ++row, out += padded) {
    const int shift = sign + x.zero_point(row, group);
    const uint8_t* __restrict bytes = x.data + row * x.stride + first * x.bits / 8;
    int64_t k = 0;
    if (x.bits == 8) {
      for (; k < length; ++k) out[k] = static_cast<int16_t>((bytes[k] ^ sign) - shift);
    } else if (first % 2 == 0) {
      for (int64_t i = 0; i < length / 2; ++i) {
        out[2 * i] = static_cast<int16_t>(((bytes[i] & 15) ^ sign) - shift);
        out[2 * i + 1] = static_cast<int16_t>((bytes[i] >> 4 ^ sign) - shift);
      }
      k = length / 2 * 2;
    }
    for (; k < length; ++k) out[k] = static_cast<int16_t>(x.value(row, first + k) + sign - shift);
    std::fill(out + length, out + padded, 0);
  }
}

// kRows x 3 dot products, each of which the compiler keeps in one vector.
template <int kRows>
void add_dots(const int16_t* a, const int16_t* b, int64_t padded, int32_t* sums) {
  int32_t own[kRows][3] = {};
  for (int64_t k = 0; k < (padded & -kLanes); ++k) {
#pragma GCC unroll 12
    for (int at = 0; at < kRows * 3; ++at)
      own[at / 3][at % 3] += a[at / 3 * padded + k] * b[at % 3 * padded + k];
  }
  for (int at = 0; at < kRows * 3; ++at) sums[at / 3 * kTileB + at % 3] += own[at / 3][at % 3];
}

struct Workspace {
  std::vector<int16_t> a, b;
  std::array<int32_t, kTileA * kTileB> sums;

  explicit Workspace(const InnerProducts& p) {
    const int64_t padded = std::min(kStretch, ceil_div(p.length, kLanes) * kLanes);
    a.resize(p.a.bits == 1 ? 0 : std::min(kTileA, p.a.rows) * padded);
    b.resize(p.a.bits == 1 ? 0 : 3 * padded);
  }

  // Over the elements [begin, end), which lie in one group.
  void sum(const InnerProducts& p, const Tile& t, int64_t begin, int64_t end, int64_t group) {
    std::fill_n(sums.begin(), t.rows * kTileB, 0);
    for (int64_t first = begin; first < end; first += kStretch) {
      const int64_t length = std::min(kStretch, end - first);
      const int64_t padded = ceil_div(length, kLanes) * kLanes;
      widen_rows(p.a, t.m, t.rows, first, length, 0, padded, a.data());
      for (int64_t j = 0; j < t.columns; j += 3) {
        widen_rows(p.b, t.n + j, std::min<int64_t>(3, t.columns - j), first, length, group, padded,
                   b.data());
        int64_t i = 0;
        for (; i + 4 <= t.rows; i += 4)
          add_dots<4>(&a[i * padded], b.data(), padded, &sums[i * kTileB + j]);
        for (; i < t.rows; ++i)
          add_dots<1>(&a[i * padded], b.data(), padded, &sums[i * kTileB + j]);
      }
    }
  }
};

int64_t differing_bits(const uint8_t* a, const uint8_t* b, int64_t length) {
  int64_t count = 0;
  for (int64_t w = 0; w < length / 64; ++w) {
    uint64_t left = 0;
    uint64_t right = 0;
    memcpy(&left, a + 8 * w, 8);
    memcpy(&right, b + 8 * w, 8);
    count += std::popcount(left ^ right);
  }
  for (int64_t i = length / 64 * 8; 8 * i < length; ++i) {
    count += std::popcount(static_cast<unsigned>(a[i] ^ b[i]) >>
                           std::max<int64_t>(0, 8 * i + 8 - length));
  }
  return count;
}

template <class Body>
void for_each_element(const Tile& t, const Body& body) {
  for (int64_t i = 0; i < t.rows; ++i) {
    for (int64_t j = 0; j < t.columns; ++j) body(t.m + i, t.n + j, i * kTileB + j);
  }
}

template <class Real>
void sum_groups(const InnerProducts& p, const Tile& t, Workspace& work) {
  std::array<Real, kTileA * kTileB> totals{};
  for (int64_t first = 0; first < p.length;) {
    const int64_t group = first / p.group;
    const int64_t end = std::min({(group + 1) * p.group, first + kLongestSum, p.length});
    work.sum(p, t, first, end, group);
    for_each_element(t, [&](int64_t /*m*/, int64_t n, int64_t at) {
      totals[at] += static_cast<Real>(work.sums[at]) * p.out.b_scale.at<Real>(n, group, 1);
    });
    first = end;
  }
  for_each_element(
      t, [&](int64_t m, int64_t n, int64_t at) { store_scaled(p.out, m, n, totals[at]); });
}

}  // namespace

void inner_products(const CpuContext& /*context*/, const InnerProducts& products,
                    const Plan& /*plan*/) {
  const int64_t across = ceil_div(products.b.rows, kTileB);
  const int64_t work_in_tile = std::min(kTileA, products.a.rows) * kTileB * (products.length + 16);
  parallel_for_wide(
      ceil_div(products.a.rows, kTileA) * across, ceil_div(1 << 20, work_in_tile),
      [&](int64_t begin, int64_t end) {
        const InnerProducts p = products;  // no store can alias a local copy
        Workspace work(p);
        for (int64_t number = begin; number < end; ++number) {
          const int64_t m = number / across * kTileA;
          const int64_t n = number % across * kTileB;
          const Tile t{m, std::min(kTileA, p.a.rows - m), n, std::min(kTileB, p.b.rows - n)};
          if (p.group > 0) {
            p.out.wide ? sum_groups<double>(p, t, work) : sum_groups<float>(p, t, work);
            continue;
          }
          if (p.a.bits == 1) {
            for_each_element(t, [&](int64_t i, int64_t j, int64_t at) {
              const int64_t count =
                  differing_bits(p.a.data + i * p.a.stride, p.b.data + j * p.b.stride, p.length);
              work.sums[at] = static_cast<int32_t>(p.dot ? p.length - 2 * count : count);
            });
          } else {
            work.sum(p, t, 0, p.length, 0);
          }
          for_each_element(
              t, [&](int64_t i, int64_t j, int64_t at) { store_sum(p.out, i, j, work.sums[at]); });
        }
      });
}

}  // namespace torch_ops::quantized
