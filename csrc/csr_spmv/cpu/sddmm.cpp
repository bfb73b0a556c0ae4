#include "common/cpu/simd.h"
#include "csr_spmv/cpu/tiles.h"

namespace torch_ops::csr_spmv {
namespace {

template <class T>
Acc<T> short_dot(const T* a, const T* b, int64_t k) {
  constexpr int kLanes = 8;
  using Lanes = Simd<Acc<T>, kLanes>;
  if (k == 1) return widen(*a) * widen(*b);
  Lanes sums{};
  int64_t c = 0;
  for (; c + kLanes <= k; c += kLanes) {
    Lanes left;
    Lanes right;
    for (int l = 0; l < kLanes; ++l) left[l] = widen(a[c + l]), right[l] = widen(b[c + l]);
    sums += left * right;
  }
  Acc<T> sum = 0;
  for (int l = 0; l < kLanes; l += 2) sum += sums[l] + sums[l + 1];
  for (; c < k; ++c) sum += widen(a[c]) * widen(b[c]);
  return sum;
}

// Runs of columns are summed apart, so that a large batch keeps its digits.
template <class T>
Acc<T> dot(const T* a, const T* b, int64_t k) {
  constexpr int64_t kRun = 512;
  if (k <= kRun) return short_dot(a, b, k);
  double sum = 0;
  for (int64_t c = 0; c < k; c += kRun) sum += short_dot(a + c, b + c, std::min(kRun, k - c));
  return static_cast<Acc<T>>(sum);
}

}  // namespace

void sddmm(const CpuContext& /*context*/, const Sampling& p, const Layout& /*layout*/) {
  dispatch_floats(p.dtype, [&]<class T>(T) {
    T* out = static_cast<T*>(p.out);
    const Faults faults = for_each_tile(p.matrix, [=](const CheckedTile& tile) {
      for (int r = 0; r <= tile.rows && tile.first_row + r < p.matrix.rows; ++r) {
        const T* row = static_cast<const T*>(p.by_row) + (tile.first_row + r) * p.k;
        for (int e = tile.bounds[r]; e < tile.bounds[r + 1]; ++e) {
          const int64_t j = tile.columns[e];
          out[tile.first_entry + e] =
              j < 0 ? poison<T>() : T(dot(row, static_cast<const T*>(p.by_column) + j * p.k, p.k));
        }
      }
    });
    if (faults.offsets != 0) std::fill_n(out, p.matrix.entries, poison<T>());
  });
}

}  // namespace torch_ops::csr_spmv
