// Index arrays and CSR row splits, as kernels see them. Nothing here trusts the arrays' contents.
#pragma once

#include "common/scalar.h"

namespace torch_ops {

// An int32 or int64 array. The width is a uniform branch, which costs less than compiling twice.
struct Indices {
  const void* data = nullptr;
  bool wide = false;

  TORCH_OPS_HD int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }

  // The same in two steps. Widening waits for the load, which a GPU kernel may want to put off.
  using Raw = Pack<uint32_t, 2>;
  TORCH_OPS_HD Raw load(int64_t i) const {
    return wide ? bit_cast<Raw>(static_cast<const int64_t*>(data)[i])
                : Raw{static_cast<const uint32_t*>(data)[i], 0};
  }
  TORCH_OPS_HD int64_t widened(Raw raw) const {
    return wide ? bit_cast<int64_t>(raw) : static_cast<int32_t>(raw.at[0]);
  }
};

// The entries [begin, end) of one row. A row with broken splits is empty and not valid.
struct Row {
  int64_t begin;
  int64_t end;
  bool valid;

  TORCH_OPS_HD int64_t size() const { return end - begin; }

  // One of `parts` even parts.
  TORCH_OPS_HD Row part(int64_t n, int64_t parts) const {
    return {begin + size() * n / parts, begin + size() * (n + 1) / parts, valid};
  }
};

// Cuts `entries` consecutive entries into `rows` rows.
struct RowSplits {
  Indices splits;  // [rows + 1]
  int64_t rows = 0;
  int64_t entries = 0;
  // Where the last row may end at the earliest. It is -1 if the entries past it are spare room. The
  // splits then count all the entries that the rows need, whether or not those fit.
  int64_t least_end = entries;

  TORCH_OPS_HD bool has_spare_room() const { return least_end < 0; }
  TORCH_OPS_HD int64_t needed() const { return has_spare_room() ? splits[rows] : entries; }
  // Where the spare room begins.
  TORCH_OPS_HD int64_t used() const { return greater<int64_t>(0, lesser(needed(), entries)); }
  TORCH_OPS_HD bool is_complete() const { return used() == needed(); }

  TORCH_OPS_HD Row row(int64_t i) const { return checked_row(i, splits[i], splits[i + 1]); }
  TORCH_OPS_HD Row checked_row(int64_t i, int64_t begin, int64_t end) const {
    const bool valid = 0 <= begin && begin <= end && end <= entries && (i > 0 || begin == 0) &&
                       (i + 1 < rows || end >= least_end);
    return valid ? Row{begin, end, true} : Row{0, 0, false};
  }

  // The row that holds an entry, or -1 if broken splits leave it without one. It is found sooner
  // given an earlier entry's, if that is near.
  TORCH_OPS_HD int64_t row_of(int64_t entry, int64_t earlier = -1) const {
    constexpr int64_t kNear = 8;
    if (rows == 0) return -1;
    const bool is_near = earlier >= 0 && earlier + kNear <= rows && entry < splits[earlier + kNear];
    int64_t low = is_near ? earlier : 0;
    for (int64_t span = is_near ? kNear : rows; span > 1;) {
      const int64_t half = span / 2;
      low += splits[low + half] <= entry ? half : 0;
      span -= half;
    }
    const Row found = row(low);
    return found.begin <= entry && entry < found.end ? low : -1;
  }

  // Calls body(row, entry) for the entries [begin, end) in order, with -1 for an entry of no row.
  template <class Body>
  TORCH_OPS_HD void walk(int64_t begin, int64_t end, const Body& body) const {
    int64_t i = -1;
    int64_t stop = begin;
    for (int64_t entry = begin; entry < end; ++entry) {
      if (entry >= stop) {
        const bool is_next = 0 <= i && i + 1 < rows && row(i + 1).end > entry;
        i = is_next ? i + 1 : row_of(entry);
        stop = i >= 0 ? row(i).end : entry < used() ? entry : end;
      }
      body(i, entry);
    }
  }
};

// A neighbour list: each edge belongs to a row and points to one of `columns` points.
struct Lists : RowSplits {
  Indices index;  // [entries]
  int64_t columns = 0;

  // The column of an edge, or -1 if it is out of range.
  TORCH_OPS_HD int64_t column(int64_t edge) const {
    const int64_t j = index[edge];
    return 0 <= j && j < columns ? j : -1;
  }
};

// A check's result is the lowest position at which it failed, or kNoFault.
constexpr int64_t kNoFault = std::numeric_limits<int64_t>::max();

TORCH_OPS_HD inline void report_fault(int64_t* first, int64_t position) {
#ifdef __CUDA_ARCH__
  atomicMin(reinterpret_cast<long long*>(first), position);
#else
  int64_t seen = __atomic_load_n(first, __ATOMIC_RELAXED);
  while (position < seen && !__atomic_compare_exchange_n(first, &seen, position, true,
                                                         __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

}  // namespace torch_ops
