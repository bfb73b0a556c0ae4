// A thread takes whole tiles. Their size is fixed, so results do not depend on the number of
// threads.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "common/cpu/parallel.h"
#include "csr_spmv/merge_path.h"

namespace torch_ops::csr_spmv {

constexpr int kItems = 1 << 11;

// rows_before, for an item whose answer lies from `low` to `high`. It reads on in order, as the
// tile will, where a search would miss the cache at each step.
inline int64_t scan_rows_before(const RowSplits& m, int64_t item, int64_t low, int64_t high) {
  for (const int64_t step : {16, 1}) {
    while (low + step <= high && m.splits[low + step] < item - (low + step - 1)) low += step;
  }
  return low;
}

// A tile whose structure was checked in vectorised loops, so that the others need no tests.
struct CheckedTile : Tile {
  int64_t number;
  const int32_t* bounds;   // [rows + 2]: row r has the entries from bounds[r] to bounds[r + 1]
  const int32_t* columns;  // [entries]; -1 for a bad one
  bool all_columns_good;
};

template <class Offset>
bool read_bounds(const Offset* splits, const Tile& tile, int32_t* bounds) {
  const Offset* ends = splits + tile.first_row + 1;
  Bits<Offset> largest = 0;
  bounds[0] = 0;
  for (int64_t r = 0; r < tile.rows; ++r) {
    const auto end =
        static_cast<Bits<Offset>>(ends[r]) - static_cast<Bits<Offset>>(tile.first_entry);
    largest = std::max(largest, end);
    bounds[r + 1] = static_cast<int32_t>(end);
  }
  bounds[tile.rows + 1] = tile.entries;
  int falls = 0;
  for (int64_t r = 0; r < tile.rows; ++r) falls |= static_cast<int>(bounds[r + 1] < bounds[r]);
  return falls == 0 && largest <= static_cast<Bits<Offset>>(tile.entries);
}

// Good int32 columns are used where they are, and the others copied to `buffer`.
template <class Index>
void read_columns(const Index* index, int64_t columns, int32_t* buffer, CheckedTile& tile) {
  index += tile.first_entry;
  const auto limit = static_cast<Bits<Index>>(columns);
  Bits<Index> largest = 0;
  // Four quarters at once, so that each maximum does not wait for the one before.
  const auto at = [&](int64_t e) { return static_cast<Bits<Index>>(index[e]); };
  const int64_t quarter = int64_t{tile.entries} / 32 * 8;
  for (int64_t e = 0; e < quarter; ++e) {
    largest = std::max(largest, std::max(std::max(at(e), at(e + quarter)),
                                         std::max(at(e + 2 * quarter), at(e + 3 * quarter))));
  }
  for (int64_t e = 4 * quarter; e < tile.entries; ++e) largest = std::max(largest, at(e));
  tile.all_columns_good = largest < limit || tile.entries == 0;
  if constexpr (std::is_same_v<Index, int32_t>) {
    tile.columns = index;
    if (tile.all_columns_good) return;
  }
  for (int64_t e = 0; e < tile.entries; ++e)
    buffer[e] = static_cast<Bits<Index>>(index[e]) < limit ? static_cast<int32_t>(index[e]) : -1;
  tile.columns = buffer;
}

// Calls body(tile) for each tile whose offsets are sound, and returns the faults.
template <class Body>
Faults for_each_tile(const Lists& m, const Body& body) {
  std::atomic<bool> offsets = m.splits[0] != 0 || m.splits[m.rows] != m.entries;
  std::atomic<bool> columns = false;
  const int64_t tiles = count_tiles(m, kItems);
  parallel_for(
      tiles, std::clamp<int64_t>(tiles / 8 / thread_count(), 1, 128),
      [&](int64_t first, int64_t last) {
        const Body own = body;  // no store can alias a local copy
        std::array<int32_t, kItems + 2> buffer;
        const int64_t last_row = rows_before(m, last * kItems);
        for (int64_t n = first, row = rows_before(m, first * kItems); n < last; ++n) {
          const int64_t next =
              n + 1 < last ? scan_rows_before(m, (n + 1) * kItems, row, last_row) : last_row;
          CheckedTile tile{
              {m, kItems, n, std::exchange(row, next), next}, n, buffer.data(), nullptr, false};
          const bool sound =
              tile.valid &&
              (m.splits.wide
                   ? read_bounds(static_cast<const int64_t*>(m.splits.data), tile, buffer.data())
                   : read_bounds(static_cast<const int32_t*>(m.splits.data), tile, buffer.data()));
          if (!sound) {
            offsets = true;
            continue;
          }
          int32_t* rest = buffer.data() + tile.rows + 2;
          if (m.index.wide) {
            read_columns(static_cast<const int64_t*>(m.index.data), m.columns, rest, tile);
          } else {
            read_columns(static_cast<const int32_t*>(m.index.data), m.columns, rest, tile);
          }
          if (!tile.all_columns_good) columns = true;
          own(tile);
        }
      });
  return {offsets, columns};
}

}  // namespace torch_ops::csr_spmv
