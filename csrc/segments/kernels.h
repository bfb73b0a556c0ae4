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
// or row goes to the last column, with -1 as its row and edge.
struct InvertParams {
  Lists lists;          // columns > 0; the splits are read only if `rows` is wanted
  int64_t* row_splits;  // [columns + 1]
  int32_t* rows;        // [entries] or null: the row that each edge came from
  int64_t* edges;       // [entries]: its old position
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
void find_faults(const CpuContext&, const CheckParams&);
void find_faults(const CudaContext&, const CheckParams&);

}  // namespace torch_ops::segments
