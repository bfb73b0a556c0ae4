// A thread takes whole tiles. Their size is fixed, so results do not depend on the number of
// threads.
#include <algorithm>
#include <atomic>

#include "common/cpu.h"
#include "csr_spmv/merge_path.h"

namespace torch_ops {
namespace {

constexpr int64_t kItems = 1 << 13;
constexpr int64_t kRun = 256;  // entries that are summed apart, so that a long row keeps its digits
constexpr int kLanes = 8;

void raise_flag(int32_t& flag) {
  std::atomic_ref(flag).store(1, std::memory_order_relaxed);
}

// Calls body(number, tile, r, begin, end) for each row r that ends in each tile, and for its tail.
template <class Body>
void for_each_part(const Lists& matrix, Faults& faults, const Body& body) {
  parallel_for(count_tiles(matrix, kItems), 1, [&](int64_t first, int64_t last) {
    const Lists m = matrix;
    const Body own = body;  // no store can alias a local copy
    for (int64_t n = first; n < last; ++n) {
      const Tile tile(m, kItems, n, rows_before(m, n * kItems), rows_before(m, (n + 1) * kItems));
      // The ends must rise from one tile to the next as well as within each.
      const int64_t stop = tile.first_entry + tile.entries;
      int64_t begin = tile.first_entry;
      bool good = tile.valid && (tile.rows == 0 ||
                                 (tile.end_of(m, 0) >= 0 && tile.end_of(m, tile.rows - 1) >= 0));
      for (int r = 0; good && r <= tile.rows; ++r) {
        const int64_t end = r < tile.rows ? m.splits[tile.first_row + r + 1] : stop;
        good = begin <= end && end <= stop;
        if (good) own(n, tile, r, begin, end);
        begin = end;
      }
      if (!good) raise_flag(faults.offsets);
    }
  });
}

template <class T, class Index>
struct Rows {
  using A = Acc<T>;
  const Index* index;
  const T* values;
  const T* x;
  uint64_t columns;
  int64_t k;
  Faults* faults;

  bool is_column(Index j) const {
    if (static_cast<uint64_t>(j) < columns) [[likely]]
      return true;
    raise_flag(faults->columns);
    return false;
  }

  A term(int64_t e) const {
    return is_column(index[e]) ? widen(values[e]) * widen(x[index[e]]) : poison<A>();
  }

  // Four sums, so that no addition waits for the one before. Gather instructions are no faster.
  A short_dot(int64_t e, int64_t end) const {
    A a = 0, b = 0, c = 0, d = 0;
    for (; e + 4 <= end; e += 4) a += term(e), b += term(e + 1), c += term(e + 2), d += term(e + 3);
    for (; e < end; ++e) a += term(e);
    return (a + b) + (c + d);
  }

  A dot(int64_t e, int64_t end) const {
    A sum = 0;
    for (; end - e > kRun; e += kRun) sum += short_dot(e, e + kRun);
    return sum + short_dot(e, end);
  }

  // kWidth columns of x from `first` on, summed in registers.
  template <int kWidth, class Emit>
  void combine(int64_t begin, int64_t end, int64_t& first, const Emit& emit) const {
    constexpr int kVector = lesser<int>(kWidth, 32 / sizeof(A));
    using Lanes [[gnu::vector_size(kVector * sizeof(A))]] = A;
    for (; first + kWidth <= k; first += kWidth) {
      Lanes sums[kWidth / kVector] = {};
      for (int64_t from = begin; from < end; from += kRun) {
        Lanes run[kWidth / kVector] = {};
        for (int64_t e = from; e < std::min(end, from + kRun); ++e) {
          if (!is_column(index[e])) {
            for (Lanes& sum : run) sum += poison<A>();
            continue;
          }
          const T* row = x + index[e] * k + first;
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

template <class T, class Index>
void multiply_as(const CpuContext& context, const Product& p, Faults& faults) {
  using A = Acc<T>;
  const Lists& m = p.matrix;
  const int64_t tiles = count_tiles(m, kItems);
  A* heads = context.scratch<A>(tiles * p.k);
  A* tails = context.scratch<A>(tiles * p.k);
  const Rows<T, Index> rows{static_cast<const Index*>(m.index.data),
                            static_cast<const T*>(p.values),
                            static_cast<const T*>(p.x),
                            static_cast<uint64_t>(m.columns),
                            p.k,
                            &faults};
  const auto part_of = [=](int64_t n, const Tile& tile, int r) -> A* {
    return r == tile.rows                      ? tails + n * p.k
           : r == 0 && tile.has_head(p.matrix) ? heads + n * p.k
                                               : nullptr;
  };
  if (p.k == 1) {
    for_each_part(m, faults, [=](int64_t n, const Tile& tile, int r, int64_t begin, int64_t end) {
      const A sum = rows.dot(begin, end);
      if (A* part = part_of(n, tile, r)) {
        *part = sum;
      } else {
        p.store<T>(tile.first_row + r, sum);
      }
    });
  } else {
    for_each_part(m, faults, [=](int64_t n, const Tile& tile, int r, int64_t begin, int64_t end) {
      A* part = part_of(n, tile, r);
      const auto emit = [&](int64_t c, A sum) {
        if (part == nullptr) return p.store<T>((tile.first_row + r) * p.k + c, sum);
        part[c] = sum;
      };
      int64_t first = 0;
      rows.template combine<4 * kLanes>(begin, end, first, emit);
      rows.template combine<kLanes>(begin, end, first, emit);
      rows.template combine<2>(begin, end, first, emit);
      rows.template combine<1>(begin, end, first, emit);
    });
  }
  if (faults.offsets != 0)
    return static_cast<void>(std::fill_n(static_cast<T*>(p.y), m.rows * p.k, poison<T>()));

  parallel_for(tiles, 256, [&](int64_t first, int64_t last) {
    for (int64_t n = first; n < last; ++n) {
      const Tile tile(m, kItems, n, rows_before(m, n * kItems), rows_before(m, (n + 1) * kItems));
      for (int64_t c = 0; c < p.k && tile.has_head(m); ++c) {
        double sum = heads[n * p.k + c];
        for (int64_t t = tile.first_tile(m, kItems); t < n; ++t) sum += tails[t * p.k + c];
        p.store<T>(tile.first_row * p.k + c, static_cast<A>(sum));
      }
    }
  });
}

template <class T>
Acc<T> dense_dot(const T* a, const T* b, int64_t k) {
  using Lanes [[gnu::vector_size(kLanes * sizeof(Acc<T>))]] = Acc<T>;
  Acc<T> sum = 0;
  int64_t c = 0;
  if (k >= kLanes) {
    Lanes sums{};
    for (; c + kLanes <= k; c += kLanes) {
      Lanes left;
      Lanes right;
      for (int l = 0; l < kLanes; ++l) left[l] = widen(a[c + l]), right[l] = widen(b[c + l]);
      sums += left * right;
    }
    for (int l = 0; l < kLanes; ++l) sum += sums[l];
  }
  for (; c < k; ++c) sum += widen(a[c]) * widen(b[c]);
  return sum;
}

}  // namespace

Layout plan_layout(const CpuContext& /*context*/, const Context& /*lasting*/,
                   const Lists& /*matrix*/) {
  return {};
}

const Faults* multiply(const CpuContext& context, const Product& p, const Layout& /*layout*/) {
  Faults& faults = *context.scratch<Faults>(1) = {};
  dispatch_floats(p.dtype, [&]<class T>(T) {
    if (p.matrix.index.wide) return multiply_as<T, int64_t>(context, p, faults);
    multiply_as<T, int32_t>(context, p, faults);
  });
  return &faults;
}

void sample(const CpuContext& /*context*/, const Sampling& p, const Layout& /*layout*/) {
  dispatch_floats(p.dtype, [&]<class T>(T) {
    T* out = static_cast<T*>(p.out);
    Faults faults{.offsets = p.matrix.rows == 0, .columns = 0};
    for_each_part(
        p.matrix, faults, [=](int64_t /*n*/, const Tile& tile, int r, int64_t begin, int64_t end) {
          if (tile.first_row + r == p.matrix.rows) return;
          const T* row = static_cast<const T*>(p.by_row) + (tile.first_row + r) * p.k;
          for (int64_t e = begin; e < end; ++e) {
            const int64_t j = p.matrix.column(e);
            out[e] = j < 0 ? poison<T>()
                           : T(dense_dot(row, static_cast<const T*>(p.by_column) + j * p.k, p.k));
          }
        });
    if (faults.offsets != 0) std::fill_n(out, p.matrix.entries, poison<T>());
  });
}

}  // namespace torch_ops
