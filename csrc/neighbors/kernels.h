// Neighbour search: build a tree over the points, count each query's neighbours, then list them.
#pragma once

#include "common/context.h"
#include "common/lists.h"
#include "neighbors/plan.h"

namespace torch_ops::neighbors {

enum class Metric { L1, L2, Linf };

struct Clouds {
  const void* positions;  // [size, 3]
  RowSplits members;      // its splits are null for a single cloud
  int64_t size;
};

// What the kernels report of their input: each is the first bad position, or kNoFault.
enum Fault {
  kBadPoint,
  kBadQuery,
  kBadRadius,
  kBadPeriod,
  kBadPointSplit,
  kBadQuerySplit,
  kExtremeCoordinate,  // no error in itself: see range.h
  kFaults
};

struct SearchParams {
  DType dtype;  // of positions, radii and distances: Float or Double
  Metric metric;
  bool ignore_query_point;
  bool exclude_self;
  bool has_radius;
  bool lists_within;  // as against the nearest
  Clouds points;
  Clouds queries;
  int64_t k;          // no row is longer
  double radius;      // used if radii is null
  const void* radii;  // [queries], or [1] with a stride of 0
  int64_t radii_stride;
  const void* period;  // [clouds, 3], [3] with a stride of 0, or null; 0 or infinity is open
  int64_t period_stride;
  int64_t* faults;  // [kFaults]
};

// A cloud against itself by L2, with no option, for whoever needs only its tree.
inline SearchParams plain_search(DType dtype, const Clouds& cloud, int64_t* faults) {
  SearchParams p{};
  p.dtype = dtype, p.metric = Metric::L2, p.points = p.queries = cloud, p.faults = faults;
  return p;
}

// See tree.h. All of it is the context's scratch memory.
struct Tree {
  static constexpr int kMaxLevels = 6;  // 32^7 exceeds the limit on points

  int levels;                   // at least 1; the top level is a single node
  void* nodes[kMaxLevels + 1];  // [0] are the leaves
  const void* queries;          // Point[queries], in the order in which to visit them
  SearchPlan plan;              // on a GPU
  void* hits;                   // what count_neighbors leaves there for list_within
};

struct SearchResult {
  const int64_t* row_splits;  // [queries + 1]
  int32_t* index;             // [edges]
  void* distance;             // [edges]
};

// sort_points gives only the Point[points] in the tree's order. Both report faults, and read a bad
// coordinate as 0, which keeps the later steps safe.
const void* sort_points(const CpuContext&, const SearchParams&);
const void* sort_points(const CudaContext&, const SearchParams&);
Tree build_tree(const CpuContext&, const SearchParams&);
Tree build_tree(const CudaContext&, const SearchParams&);

// counts: [queries], the points within the radius, though it may stop at any count above k. Without
// has_radius it is instead the number of points outside it, up to k. exclude_self has to be false.
void count_neighbors(const CpuContext&, const SearchParams&, const Tree&, int64_t* counts);
void count_neighbors(const CudaContext&, const SearchParams&, const Tree&, int64_t* counts);

// Takes the excluded edges off the counts, and limits them to k.
void trim_counts(const CpuContext&, const SearchParams&, const Tree&, int64_t* counts);
void trim_counts(const CudaContext&, const SearchParams&, const Tree&, int64_t* counts);

// Turns the counts in the first `rows` entries into rows + 1 splits.
void sum_counts(const CpuContext&, int64_t* counts, int64_t rows);
void sum_counts(const CudaContext&, int64_t* counts, int64_t rows);

// The rows + 1 splits of rows that have k edges each.
void even_splits(const CpuContext&, int64_t* splits, int64_t rows, int64_t k);
void even_splits(const CudaContext&, int64_t* splits, int64_t rows, int64_t k);

// For a search with a capacity.
struct RoomParams {
  int64_t rows, capacity;
  int64_t* splits;        // [rows + 1]; after a fault they all become -1
  int64_t* room;          // [rows + 1]: the splits within the capacity, where the rows are written
  const int64_t* faults;  // null if the host has seen them
  // Whether an extreme coordinate is a fault: see range.h.
  bool leaves_range;
  const bool* leaves_range_on_device;
};

void make_room(const CpuContext&, const RoomParams&);
void make_room(const CudaContext&, const RoomParams&);

// Rows in the tree's order. A row that is too short for its edges gets the first of them.
void list_within(const CpuContext&, const SearchParams&, const Tree&, const SearchResult&);
void list_within(const CudaContext&, const SearchParams&, const Tree&, const SearchResult&);

// Fills each row with the nearest points, by (distance, index). CUDA poisons the outputs after a
// fault, for graphs that cannot raise.
void list_nearest(const CpuContext&, const SearchParams&, const Tree&, const SearchResult&);
void list_nearest(const CudaContext&, const SearchParams&, const Tree&, const SearchResult&);

}  // namespace torch_ops::neighbors
