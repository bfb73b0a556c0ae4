#include <algorithm>
#include <atomic>
#include <numeric>
#include <vector>

#include "common/cpu/parallel.h"
#include "segments/elements.h"

namespace torch_ops::segments {
namespace {

uint64_t fingerprint_of(Indices array, int64_t count, uint64_t salt) {
  const int64_t bytes = count * (array.wide ? 8 : 4);
  const auto word = [&](int64_t n, size_t size) {
    uint64_t value = 0;
    memcpy(&value, static_cast<const char*>(array.data) + 8 * n, size);
    return fingerprint_term(value, salt + n);
  };
  std::atomic<uint64_t> total = bytes % 8 != 0 ? word(bytes / 8, 4) : 0;
  parallel_for_wide(bytes / 8, 1 << 15, [&](int64_t begin, int64_t end) {
    uint64_t sum = 0;
    for (int64_t n = begin; n < end; ++n) sum += word(n, 8);
    total += sum;
  });
  return total;
}

// Calls body(channels), with a constant for single values and positions, which unrolls their loops.
template <class Body>
void with_channels(int64_t channels, const Body& body) {
  if (channels == 1) return body(std::integral_constant<int64_t, 1>{});
  if (channels == 3) return body(std::integral_constant<int64_t, 3>{});
  body(channels);
}

}  // namespace

void reduce_rows(const CpuContext& /*context*/, const ReduceParams& p) {
  constexpr int64_t kParts = 64;  // of a long row
  const int64_t longest = std::max(4 * kParts, (1 << 18) / p.channels);
  dispatch_numbers(p.dtype, [&]<class T>(T) {
    using A = typename Reducer<T>::A;
    const Reducer<T> reducer{p};
    const auto reduce = [&](Row row, A* __restrict totals) {
      with_channels(p.channels, [&](auto channels) {
        std::fill_n(totals, +channels, reducer.identity());
        for (int64_t k = row.begin; k < row.end; ++k) {
          for (int64_t c = 0; c < channels; ++c) totals[c] = reducer(totals[c], reducer.load(k, c));
        }
      });
    };
    LongRows long_rows;
    const int64_t work_per_row = (p.rows.entries / p.rows.rows + 1) * p.channels;
    parallel_for(p.rows.rows, ceil_div(1 << 15, work_per_row), [&](int64_t begin, int64_t end) {
      std::vector<A> totals(p.channels);
      for (int64_t i = begin; i < end; ++i) {
        const Row row = p.rows.row(i);
        if (row.size() > longest) {
          long_rows.add(i);
          continue;
        }
        reduce(row, totals.data());
        for (int64_t c = 0; c < p.channels; ++c) reducer.store(i, row, c, totals[c]);
      }
    });
    for (const int64_t i : long_rows.rows) {
      const Row row = p.rows.row(i);
      const int64_t pitch = p.channels + 16;  // no two parts share a cache line
      std::vector<A> parts(kParts * pitch);
      parallel_for(kParts, 1, [&](int64_t n, int64_t /*end*/) {
        reduce(row.part(n, kParts), &parts[n * pitch]);
      });
      for (int64_t c = 0; c < p.channels; ++c) {
        for (int64_t n = 1; n < kParts; ++n) parts[c] = reducer(parts[c], parts[n * pitch + c]);
        reducer.store(i, row, c, parts[c]);
      }
    }
  });
}

void gather(const CpuContext& /*context*/, const GatherParams& p) {
  dispatch_numbers(p.dtype, [&]<class T>(T) {
    parallel_for(p.lists.used(), ceil_div(1 << 15, p.channels), [&](int64_t begin, int64_t end) {
      with_channels(p.channels, [&](auto channels) {
        const auto copy = [&](int64_t source, int64_t entry) {
          T* out = static_cast<T*>(p.out) + entry * channels;
          for (int64_t c = 0; c < channels; ++c)
            out[c] =
                source < 0 ? poison<T>() : static_cast<const T*>(p.values)[source * channels + c];
        };
        if (p.lists.index.data == nullptr) return p.lists.walk(begin, end, copy);
        for (int64_t k = begin; k < end; ++k) copy(p.lists.column(k), k);
      });
    });
  });
}

// A counting sort. Each thread reads the whole index and handles its own range of columns, which
// keeps the order within a column with no counters per thread.
void invert(const CpuContext& context, const InvertParams& p) {
  const Lists& lists = p.lists;
  const int64_t grain =
      lists.entries < 1 << 16 ? lists.columns : ceil_div(lists.columns, thread_count());
  const auto each_edge = [&](const auto& body) {
    parallel_for(lists.columns, grain, [&](int64_t begin, int64_t end) {
      const auto visit = [&](int64_t i, int64_t k) {
        const bool valid = i >= 0 && lists.column(k) >= 0;
        const int64_t j = p.key(k, valid ? lists.index[k] : -1);
        if (begin <= j && j < end) body(j, valid ? i : -1, k);
      };
      if (p.rows != nullptr) return lists.walk(0, lists.used(), visit);
      for (int64_t k = 0; k < lists.entries; ++k) visit(0, k);
    });
  };

  std::fill_n(p.row_splits, lists.columns + 1, 0);
  each_edge([&](int64_t j, int64_t /*i*/, int64_t /*k*/) { ++p.row_splits[j + 1]; });
  std::partial_sum(p.row_splits, p.row_splits + lists.columns + 1, p.row_splits);

  auto* next = context.scratch<int64_t>(lists.columns);
  std::copy_n(p.row_splits, lists.columns, next);
  each_edge([&](int64_t j, int64_t i, int64_t k) { p.store(next[j]++, i, k); });
  for (int64_t k = lists.used(); k < lists.entries; ++k) p.store(k, -1, k);
  for (int64_t j = 0; j <= lists.columns; ++j) p.row_splits[j] = p.split(p.row_splits[j]);
}

void refresh_inverse(const CpuContext& context, const InvertParams& p, Fingerprints fingerprints) {
  const Lists& lists = p.lists;
  const uint64_t sum =
      fingerprint_of(lists.index, lists.entries, 0) +
      fingerprint_of(lists.splits, p.rows != nullptr ? lists.rows + 1 : 0, kSplitsSalt);
  if (fingerprints.update(0, sum)) invert(context, p);
}

void clear_spare_room(const CpuContext& /*context*/, const SpareParams& p) {
  dispatch_numbers(p.dtype, [&]<class T>(T) { ClearSpareRoom<T>{p, 1}(0); });
}

void find_faults(const CpuContext& context, const CheckParams& p) {
  const FindFaults check{p};
  for_each(context, check.positions(), check);
}

}  // namespace torch_ops::segments
