// A sweep in which each edge meets one cell, so that it needs no patches and empty cells cost
// nothing. A thread takes a chunk of rows and sorts its edges by cell. Each cell's edges then meet
// its matrix in tiles of registers, straight from the columns' values.
#include <algorithm>
#include <numeric>
#include <vector>

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv {
namespace {

constexpr int64_t kRun = 256;  // terms of the filter's gradient that are summed before float64

// kRows x kWidth sums, for vectors of kBytes. The baseline has no fused multiply-add.
template <class A, int kBytes>
struct Tile {
  static constexpr int kLanes = kBytes / sizeof(A);
  static constexpr int kWidth = 2 * kLanes;
  static constexpr int kRows = kBytes == 64 ? 8 : 6;
  using Lanes = Simd<A, kLanes>;

  Lanes sums[kRows][2] = {};

  // sums[r] += left(r) * factor * right
  template <class Left>
  void add(const Left& left, const A* right, A factor) {
    const auto* halves = reinterpret_cast<const UnalignedSimd<A, kLanes>*>(right);
    const Lanes scaled[2] = {factor * halves[0], factor * halves[1]};
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Lanes value = left(r) - Lanes{};
#pragma GCC unroll 2
      for (int h = 0; h < 2; ++h) sums[r][h] = multiply_add(value, scaled[h], sums[r][h]);
    }
  }

  void store(A (&to)[kRows][kWidth]) const {
#pragma GCC unroll 16
    for (int n = 0; n < 2 * kRows; ++n)
      reinterpret_cast<UnalignedSimd<A, kLanes>*>(to[n / 2])[n % 2] = sums[n / 2][n % 2];
  }
};

template <class A>
struct CellEdge {
  const A* values;  // of its column
  A weight;
  int32_t row;  // within the chunk
};

// What the threads share, in the type of the sums.
template <class A>
struct Operands {
  const A* values;    // [columns, channels]
  const A* matrices;  // [cells, tiles, channels, a tile's width], or null
  int64_t width;      // the outputs, padded to whole tiles
};

template <class A, int kBytes>
class Worker {
 public:
  Worker(const SweepParams& p, const Operands<A>& operands)
      : p_(p),
        operands_(operands),
        channels_(p.column_values.channels),
        splits_(p.geometry.cells() + 2),
        by_row_(p.plan.chunk_rows * operands.width) {}

  // totals: [cells, channels, width], or null.
  void run(Row rows, double* totals) {
    sort_edges(rows);
    const auto each_value = [&](const auto& body) {
      dispatch_floats(p_.column_values.dtype, [&]<class T>(T) {
        if constexpr (std::is_same_v<Acc<T>, A>) {
          for (int64_t n = 0; n < rows.size(); ++n) {
            A* own = &by_row_[n * operands_.width];
            for (int64_t c = 0; c < p_.outputs; ++c)
              body(T{}, own[c], (rows.begin + n) * p_.outputs + c);
          }
        }
      });
    };
    if (totals != nullptr) {
      each_value([&]<class T>(T, A& own, int64_t at) {
        own = widen(static_cast<const T*>(p_.row_values)[at]);
      });
      for (int cell = 0; cell < p_.geometry.cells(); ++cell) add_to_filter(cell, totals);
    }
    if (p_.row_result != nullptr) {
      std::fill_n(by_row_.data(), rows.size() * operands_.width, 0);
      for (int cell = 0; cell < p_.geometry.cells(); ++cell) add_to_rows(cell);
      each_value(
          [&]<class T>(T, A& own, int64_t at) { static_cast<T*>(p_.row_result)[at] = T(own); });
    }
  }

 private:
  using Sums = Tile<A, kBytes>;
  static constexpr int kRows = Sums::kRows, kWidth = Sums::kWidth;

  // A bad edge has a weight of NaN, on the first cell.
  void sort_edges(Row rows) {
    const Geometry& g = p_.geometry;
    const int64_t first = g.lists.splits[rows.begin];
    const int64_t count = g.lists.splits[rows.end] - first;
    unsorted_.resize(count), cells_.resize(count), edges_.resize(count);
    std::ranges::fill(splits_, 0);
    for (int64_t i = rows.begin, e = 0; i < rows.end; ++i) {
      for (const int64_t end = g.lists.splits[i + 1] - first; e < end; ++e) {
        const Edge<A> edge = read_edge<A>(g, i, first + e);
        const Sample<A> sample = sample_of(g, edge);
        const auto along = [&](int a) { return static_cast<int>(sample.t[a]); };
        cells_[e] = (along(2) * g.size[1] + along(1)) * g.size[0] + along(0);
        unsorted_[e] = {operands_.values + greater(edge.column, 0) * channels_, sample.weight,
                        static_cast<int32_t>(i - rows.begin)};
        __builtin_prefetch(unsorted_[e].values, 0, 2);
        ++splits_[cells_[e] + 2];
      }
    }
    std::partial_sum(splits_.begin(), splits_.end(), splits_.begin());
    for (int64_t e = 0; e < count; ++e) edges_[splits_[cells_[e] + 1]++] = unsorted_[e];
  }

  // A tile's rows are edges. Those past the last repeat it, and are not stored.
  void add_to_rows(int cell) {
    const int64_t end = splits_[cell + 1];
    for (int64_t column = 0; column < operands_.width; column += kWidth) {
      const A* matrix = operands_.matrices + (cell * operands_.width + column) * channels_;
      for (int64_t first = splits_[cell]; first < end; first += kRows) {
        const A* values[kRows];
        for (int r = 0; r < kRows; ++r) values[r] = edges_[lesser(first + r, end - 1)].values;
        Sums tile;
        for (int64_t c = 0; c < channels_; ++c)
          tile.add([&](int r) { return values[r][c]; }, matrix + c * kWidth, 1);
        A sums[kRows][kWidth];
        tile.store(sums);
        for (int64_t r = 0; r < lesser<int64_t>(kRows, end - first); ++r) {
          const CellEdge<A> edge = edges_[first + r];
          A* out = &by_row_[edge.row * operands_.width + column];
#pragma omp simd
          for (int c = 0; c < kWidth; ++c) out[c] += edge.weight * sums[r][c];
        }
      }
    }
  }

  // A tile's rows are channels, likewise.
  void add_to_filter(int cell, double* totals) {
    for (int64_t first = splits_[cell]; first < splits_[cell + 1]; first += kRun) {
      const int64_t end = lesser(first + kRun, splits_[cell + 1]);
      for (int64_t column = 0; column < operands_.width; column += kWidth) {
        for (int64_t top = 0; top < channels_; top += kRows) {
          const int64_t count = lesser<int64_t>(kRows, channels_ - top);
          Sums tile;
          const auto add_edges = [&](auto last) {
            for (int64_t e = first; e < end; ++e) {
              const CellEdge<A> edge = edges_[e];
              tile.add([&](int r) { return edge.values[top + lesser<int64_t>(r, last)]; },
                       &by_row_[edge.row * operands_.width + column], edge.weight);
            }
          };
          count == kRows ? add_edges(std::integral_constant<int64_t, kRows - 1>{})
                         : add_edges(count - 1);
          A sums[kRows][kWidth];
          tile.store(sums);
          for (int64_t r = 0; r < count; ++r) {
            double* out = totals + (cell * channels_ + top + r) * operands_.width + column;
            for (int c = 0; c < kWidth; ++c) out[c] += sums[r][c];
          }
        }
      }
    }
  }

  const SweepParams& p_;
  const Operands<A>& operands_;
  int64_t channels_;
  std::vector<int64_t> splits_;  // of edges_, by cell
  std::vector<A> by_row_;        // [chunk, width]: the rows' values, and then their sums
  std::vector<CellEdge<A>> unsorted_, edges_;
  std::vector<int32_t> cells_;
};

// Calls body(cell, channel, its place in [cells, channels]) on the threads.
template <class Body>
void for_each_filter_row(const SweepParams& p, const Body& body) {
  const int64_t channels = p.column_values.channels;
  parallel_for(p.geometry.cells() * channels, ceil_div(1 << 14, p.outputs),
               [&](int64_t begin, int64_t end) {
                 for (int64_t n = begin; n < end; ++n) body(n / channels, n % channels, n);
               });
}

template <class T>
Operands<Acc<T>> operands_of(const CpuContext& context, const SweepParams& p, int64_t tile) {
  using A = Acc<T>;
  const int64_t channels = p.column_values.channels, width = ceil_div(p.outputs, tile) * tile;
  Operands<A> operands{static_cast<const A*>(p.column_values.data), nullptr, width};
  if constexpr (kIsHalf<T>) {
    auto* wide = context.scratch<A>(p.geometry.lists.columns * channels);
    for_each(context, p.geometry.lists.columns * channels, [&](int64_t at) {
      wide[at] = widen(static_cast<const T*>(p.column_values.data)[at]);
    });
    operands.values = wide;
  }
  if (p.row_result == nullptr) return operands;
  auto* matrices = context.scratch<A>(p.geometry.cells() * channels * width);
  for_each_filter_row(p, [&](int64_t cell, int64_t a, int64_t /*n*/) {
    for (int64_t column = 0; column < width; column += tile) {
      A* out = matrices + (cell * width + column) * channels + a * tile;
      for (int64_t b = column; b < column + tile; ++b)
        *out++ = b < p.outputs ? widen(p.filters.at<const T>(cell, a, b)) : 0;
    }
  });
  operands.matrices = matrices;
  return operands;
}

// Chunks go to parts in turn. Each has its own `length` totals, so the bits do not depend on
// timing.
template <class A>
void run_parts(const SweepParams& p, const Operands<A>& operands, int64_t parts, double* totals,
               int64_t length) {
  const int64_t rows = p.plan.rows, size = p.plan.chunk_rows;
  parallel_for_vectors(parts, [&]<int kBytes>(std::integral_constant<int, kBytes>, int64_t part) {
    double* own = totals != nullptr ? totals + part * length : nullptr;
    if (own != nullptr) std::fill_n(own, length, 0);
    Worker<A, kBytes> worker(p, operands);
    for (int64_t first = part * size; first < rows; first += parts * size)
      worker.run({first, lesser(first + size, rows), true}, own);
  });
}

template <class T>
void sweep(const CpuContext& context, const SweepParams& p) {
  using A = Acc<T>;
  const Operands<A> operands =
      operands_of<T>(context, p, int64_t{2} * vector_bytes() / int64_t{sizeof(A)});
  const int64_t chunks = ceil_div(p.plan.rows, p.plan.chunk_rows);
  const int64_t length = p.geometry.cells() * p.column_values.channels * operands.width;
  const bool wants_filter = p.filter_result.data != nullptr;
  const int64_t most = wants_filter ? std::clamp<int64_t>((1 << 26) / length, 1, thread_count())
                                    : int64_t{8} * thread_count();
  const int64_t parts = lesser(chunks, most);
  double* totals = wants_filter ? context.scratch<double>(parts * length) : nullptr;
  run_parts(p, operands, parts, totals, length);
  if (!wants_filter) return;
  for_each_filter_row(p, [&](int64_t cell, int64_t a, int64_t n) {
    double* sums = totals + n * operands.width;
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t b = 0; b < p.outputs; ++b) sums[b] += sums[part * length + b];
    }
    for (int64_t b = 0; b < p.outputs; ++b)
      p.filter_result.at<T>(cell, a, b) = T(static_cast<A>(sums[b]));
  });
}

}  // namespace

void one_cell_sweep(const CpuContext& context, const SweepParams& p) {
  dispatch_floats(p.column_values.dtype, [&]<class T>(T) { sweep<T>(context, p); });
}

}  // namespace torch_ops::continuous_conv
