// Ragged arrays: reducing rows, spreading them out again, inverting and checking neighbour lists.
#pragma once

#include "common/context.h"
#include "common/fingerprint.h"
#include "common/lists.h"

namespace torch_ops::segments {

enum class Reduction { Sum, Mean, Min, Max };

struct ReduceParams {
  DType dtype;
  Reduction reduction;
  RowSplits rows;
  int64_t channels;
  const void* values;    // [entries, channels]
  const int64_t* order;  // [entries] or null: entry k is values[order[k]]; -1 poisons its row
  void* out;             // [rows, channels]; int64 for a sum of integers
  const int32_t* visit;  // [rows] or null: an order of the rows in which their entries stay in L2
};

// out[k] = values[index[k]] if there is an index, else values[the row that holds k].
struct GatherParams {
  DType dtype;
  Lists lists;
  int64_t channels;
  const void* values;  // [columns or rows, channels]
  void* out;           // [entries, channels]
};

// Lists the same edges by column, in their old order within a column. An edge with no valid column
// or row goes to the last column, with -1 as its row and edge. Spare room stays where it is, with 0
// as its row.
struct InvertParams {
  Lists lists;          // columns > 0; the splits are read only if `rows` is wanted
  int64_t* row_splits;  // [columns + 1]
  int32_t* rows;        // [entries] or null: the row that each edge came from
  int64_t* edges;       // [entries]: its old position

  // The column by which an edge is sorted, given its own or -1.
  TORCH_OPS_HD int64_t key(int64_t edge, int64_t column) const {
    return edge >= lists.used() ? lists.columns : column >= 0 ? column : lists.columns - 1;
  }

  // Any column may lack one of the edges that did not fit, so all their splits are then broken.
  TORCH_OPS_HD int64_t split(int64_t found) const {
    return lists.is_complete() ? found : lists.needed();
  }

  // Position k gets an edge of row i, or of no row if i is -1.
  TORCH_OPS_HD void store(int64_t k, int64_t i, int64_t edge) const {
    const bool is_spare = k >= lists.used();
    if (rows != nullptr) rows[k] = is_spare ? 0 : static_cast<int32_t>(i);
    edges[k] = is_spare ? k : i < 0 ? -1 : edge;
  }
};

// Zeroes the spare room of values by entry. If the entries did not all fit, floats become NaN.
struct SpareParams {
  DType dtype;
  RowSplits rows;
  int64_t channels;  // 0 for values that are not by entry, and so have no spare room
  int64_t size;
  void* values;  // [size], or [entries, channels]
};

// Sets the positions of row splits apart from those of the index, in their joint fingerprint.
constexpr uint64_t kSplitsSalt = uint64_t{1} << 40;

struct CheckParams {
  Lists lists;      // the index may be null
  int64_t* faults;  // [2]: the first bad row split, the first bad index
};

void reduce_rows(const CpuContext&, const ReduceParams&);
void reduce_rows(const CudaContext&, const ReduceParams&);
void gather(const CpuContext&, const GatherParams&);
void gather(const CudaContext&, const GatherParams&);
void invert(const CpuContext&, const InvertParams&);
void invert(const CudaContext&, const InvertParams&);
// Keeps an inverse of fewer than 2^31 edges up to date with its lists.
void refresh_inverse(const CpuContext&, const InvertParams&, Fingerprints);
void refresh_inverse(const CudaContext&, const InvertParams&, Fingerprints);
void clear_spare_room(const CpuContext&, const SpareParams&);
void clear_spare_room(const CudaContext&, const SpareParams&);
void find_faults(const CpuContext&, const CheckParams&);
void find_faults(const CudaContext&, const CheckParams&);

}  // namespace torch_ops::segments
