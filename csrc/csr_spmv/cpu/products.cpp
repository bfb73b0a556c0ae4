#include "common/cpu/simd.h"
#include "csr_spmv/cpu/tiles.h"

namespace torch_ops::csr_spmv {
namespace {

constexpr int kRun = 256;     // entries that are summed apart, so that a long row keeps its digits
constexpr int kLaneRun = 64;  // likewise, where one lane takes all of a run
constexpr int kLanes = 8;

template <class T>
struct Operands {
  using A = Acc<T>;
  const int32_t* columns;
  const T* values;
  const T* x;
  int64_t k;

  // Columns are a whole tile ahead, since they are read first for their check.
  void fetch_ahead(int64_t e) const {
    __builtin_prefetch(columns + e + kItems);
    __builtin_prefetch(values + e + 512);
  }

  // For k = 1 and good columns. SIMD lanes take adjacent entries; gather instructions are no faster
  // than filling them one by one.
  A short_dot(int64_t e, int64_t end) const {
    constexpr int64_t kVector = 16 / sizeof(A);
    using Lanes = Simd<A, kVector>;
    const auto terms = [&](int64_t first) {
      Lanes left;
      Lanes right;
      for (int l = 0; l < kVector; ++l) left[l] = widen(values[first + l]);
      for (int l = 0; l < kVector; l += 2) {
        uint64_t pair = 0;  // one load for two
        memcpy(&pair, columns + first + l, sizeof(pair));
        right[l] = widen(x[static_cast<uint32_t>(pair)]), right[l + 1] = widen(x[pair >> 32]);
      }
      return left * right;
    };
    A sum = 0;
    fetch_ahead(e);
    if (end - e >= 2 * kVector) {
      Lanes a{};
      Lanes b{};
      for (; e + 2 * kVector <= end; e += 2 * kVector) {
        fetch_ahead(e + 2 * kVector);
        a += terms(e), b += terms(e + kVector);
      }
      a += b;
      if constexpr (kVector == 4) a += Lanes{a[2], a[3], a[0], a[1]};
      sum = a[0] + a[1];
    }
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kVector - 1; ++i) {
      if (i >= end - e) break;
      sum += widen(values[e + i]) * widen(x[columns[e + i]]);
    }
    return sum;
  }

  A dot(int64_t e, int64_t end) const {
    if (end - e <= kRun) [[likely]]
      return short_dot(e, end);
    A sum = 0;
    for (; e < end; e += kRun) sum += short_dot(e, std::min(e + kRun, end));
    return sum;
  }

  // Columns of x from `first` on, kWidth at a time, while there are that many. SIMD lanes take
  // adjacent ones.
  template <int kWidth, class Emit>
  void combine(int64_t begin, int64_t end, int64_t& first, const Emit& emit) const {
    constexpr int kVector = lesser<int>(kWidth, 32 / sizeof(A));
    using Lanes = Simd<A, kVector>;
    for (; first + kWidth <= k; first += kWidth) {
      Lanes sums[kWidth / kVector] = {};
      for (int64_t from = begin; from < end; from += kLaneRun) {
        Lanes run[kWidth / kVector] = {};
        for (int64_t e = from; e < std::min(end, from + kLaneRun); ++e) {
          if (columns[e] < 0) [[unlikely]] {
            for (Lanes& sum : run) sum += poison<A>();
            continue;
          }
          const T* row = x + columns[e] * k + first;
          for (int v = 0; v < kWidth / kVector; ++v) {
            Lanes lanes;
            for (int l = 0; l < kVector; ++l) lanes[l] = widen(row[v * kVector + l]);
            run[v] += widen(values[e]) * lanes;
          }
        }
        for (int v = 0; v < kWidth / kVector; ++v) sums[v] += run[v];
      }
      for (int c = 0; c < kWidth; ++c) emit(first + c, sums[c / kVector][c % kVector]);
    }
  }
};

template <class T>
Faults multiply_as(const CpuContext& context, const Product& p) {
  using A = Acc<T>;
  const Lists& m = p.matrix;
  const int64_t tiles = count_tiles(m, kItems);
  A* heads = context.scratch<A>(tiles * p.k);
  A* tails = context.scratch<A>(tiles * p.k);
  auto* joined_rows = context.scratch<int64_t>(tiles);  // -1 for a tile without a head
  const Faults faults = for_each_tile(m, [=](const CheckedTile& tile) {
    const Operands<T> operands{tile.columns, static_cast<const T*>(p.values) + tile.first_entry,
                               static_cast<const T*>(p.x), p.k};
    const bool is_simple = p.k == 1 && tile.all_columns_good;
    const auto sum_row = [&](int64_t r, const auto& emit) {
      if (is_simple) return emit(0, operands.dot(tile.bounds[r], tile.bounds[r + 1]));
      int64_t first = 0;
      operands.template combine<4 * kLanes>(tile.bounds[r], tile.bounds[r + 1], first, emit);
      operands.template combine<kLanes>(tile.bounds[r], tile.bounds[r + 1], first, emit);
      operands.template combine<2>(tile.bounds[r], tile.bounds[r + 1], first, emit);
      operands.template combine<1>(tile.bounds[r], tile.bounds[r + 1], first, emit);
    };
    const bool has_head = tile.has_head(p.matrix);
    joined_rows[tile.number] = has_head ? tile.first_row : -1;
    for (int64_t r = 0; r <= tile.rows; ++r) {
      A* part = r == tile.rows ? tails : r == 0 && has_head ? heads : nullptr;
      if (part == nullptr && is_simple && p.alpha == 1 && p.beta == 0) {
        T* y = static_cast<T*>(p.y) + tile.first_row;
        const int32_t* bounds = tile.bounds;
        for (const int64_t rows = tile.rows; r < rows; ++r)
          y[r] = T(operands.dot(bounds[r], bounds[r + 1]));
        part = tails;
      }
      sum_row(r, [&](int64_t c, A sum) {
        if (part == nullptr) return p.store<T>((tile.first_row + r) * p.k + c, sum);
        part[tile.number * p.k + c] = sum;
      });
    }
  });

  if (faults.offsets != 0) std::fill_n(static_cast<T*>(p.y), m.rows * p.k, poison<T>());
  for (int64_t n = 0; n < tiles && faults.offsets == 0; ++n) {
    const int64_t row = joined_rows[n];
    for (int64_t c = 0; c < p.k && row >= 0; ++c) {
      double sum = heads[n * p.k + c];
      for (int64_t t = first_tile(m, row, kItems); t < n; ++t) sum += tails[t * p.k + c];
      p.store<T>(row * p.k + c, static_cast<A>(sum));
    }
  }
  return faults;
}

}  // namespace

Layout plan_layout(const CpuContext& /*context*/, const Context& /*lasting*/,
                   const Lists& /*matrix*/) {
  return {};
}

const Faults* multiply(const CpuContext& context, const Product& p, const Layout& /*layout*/,
                       const Plan& /*plan*/) {
  auto* faults = context.scratch<Faults>(1);
  dispatch_floats(p.dtype, [&]<class T>(T) { *faults = multiply_as<T>(context, p); });
  return faults;
}

}  // namespace torch_ops::csr_spmv
