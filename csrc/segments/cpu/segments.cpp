#include <algorithm>
#include <numeric>
#include <vector>

#include "common/cpu/parallel.h"
#include "segments/elements.h"

namespace torch_ops::segments {
namespace {

// Calls body(row, entry) for the entries [begin, end) in order, with -1 for an entry of no row.
template <class Body>
void walk_entries(const RowSplits& splits, int64_t begin, int64_t end, const Body& body) {
  for (int64_t entry = begin; entry < end;) {
    const int64_t i = splits.row_of(entry);
    const int64_t stop = i < 0 ? entry + 1 : std::min(end, splits.row(i).end);
    for (; entry < stop; ++entry) body(i, entry);
  }
}

}  // namespace

void reduce_rows(const CpuContext& /*context*/, const ReduceParams& p) {
  dispatch_numbers(p.dtype, [&]<class T>(T) {
    // In double, a row of any length keeps float32's accuracy.
    using A = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
    const Reducer<T, A> reducer{p};
    const int64_t work_per_row = (p.rows.entries / p.rows.rows + 1) * p.channels;
    parallel_for(p.rows.rows, ceil_div(1 << 15, work_per_row), [&](int64_t begin, int64_t end) {
      std::vector<A> totals(p.channels);
      for (int64_t i = begin; i < end; ++i) {
        const Row row = p.rows.row(i);
        std::fill(totals.begin(), totals.end(), reducer.identity());
        for (int64_t k = row.begin; k < row.end; ++k) {
          for (int64_t c = 0; c < p.channels; ++c)
            totals[c] = reducer(totals[c], reducer.load(k, c));
        }
        for (int64_t c = 0; c < p.channels; ++c) reducer.store(i, row, c, totals[c]);
      }
    });
  });
}

void gather(const CpuContext& /*context*/, const GatherParams& p) {
  dispatch_numbers(p.dtype, [&]<class T>(T) {
    const auto copy = [&](int64_t source, int64_t entry) {
      T* out = static_cast<T*>(p.out) + entry * p.channels;
      for (int64_t c = 0; c < p.channels; ++c) {
        out[c] =
            source < 0 ? poison<T>() : static_cast<const T*>(p.values)[source * p.channels + c];
      }
    };
    parallel_for(p.lists.entries, ceil_div(1 << 15, p.channels), [&](int64_t begin, int64_t end) {
      if (p.lists.index.data == nullptr) return walk_entries(p.lists, begin, end, copy);
      for (int64_t k = begin; k < end; ++k) copy(p.lists.column(k), k);
    });
  });
}

// A counting sort. Each thread reads the whole index and handles its own range of columns, which
// keeps the order within a column with no counters per thread.
void invert(const CpuContext& context, const InvertParams& p) {
  const Lists& lists = p.lists;
  const int64_t last = lists.columns - 1;
  const int64_t grain =
      lists.entries < 1 << 16 ? lists.columns : ceil_div(lists.columns, thread_count());
  const auto each_edge = [&](const auto& body) {
    parallel_for(lists.columns, grain, [&](int64_t begin, int64_t end) {
      const auto visit = [&](int64_t i, int64_t k) {
        const bool valid = i >= 0 && lists.column(k) >= 0;
        const int64_t j = valid ? lists.index[k] : last;
        if (begin <= j && j < end) body(j, valid ? i : -1, valid ? k : -1);
      };
      if (p.rows != nullptr) return walk_entries(lists, 0, lists.entries, visit);
      for (int64_t k = 0; k < lists.entries; ++k) visit(0, k);
    });
  };

  std::fill_n(p.row_splits, lists.columns + 1, 0);
  each_edge([&](int64_t j, int64_t /*i*/, int64_t /*k*/) { ++p.row_splits[j + 1]; });
  std::partial_sum(p.row_splits, p.row_splits + lists.columns + 1, p.row_splits);

  auto* next = context.scratch<int64_t>(lists.columns);
  std::copy_n(p.row_splits, lists.columns, next);
  each_edge([&](int64_t j, int64_t i, int64_t k) {
    if (p.rows != nullptr) p.rows[next[j]] = static_cast<int32_t>(i);
    p.edges[next[j]++] = k;
  });
}

void find_faults(const CpuContext& context, const CheckParams& p) {
  const FindFaults check{p};
  for_each(context, check.positions(), check);
}

}  // namespace torch_ops::segments
