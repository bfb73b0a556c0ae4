// How a warp of patches_sorted.cu reads its rows.
#pragma once

#include "common/cuda/launch.cuh"
#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv {

constexpr int kBatch = 2 * kWarp;

// Up to 64 edges of one row, two for each lane.
struct Batch {
  int turn;  // which of the warp's rows
  int count;
  int32_t row;
  Vector<float> centre;
  RawEdge<float> edges[2];
};

// Hands a warp its batches. A warp has no other work while it waits, so both rounds of an edge's
// loads start a batch ahead of their use. Lane l brings the warp's l-th row, so there are at
// most 32. The rows' numbers go to shared memory, as they would otherwise be spilled.
class RowFeed {
 public:
  __device__ RowFeed(const Geometry& g, int32_t row, Row edges, int32_t (&rows)[kWarp])
      : g_(g), rows_(rows), edges_(edges), first_(__shfl_sync(kAllLanes, edges.begin, 0)) {
    rows[lane_id()] = row;
    __syncwarp();
    fetch_links();
  }

  __device__ Batch next() {
    const int32_t row = rows_[turn_ & (kWarp - 1)];
    const Batch batch{turn_,
                      count_,
                      row,
                      row_position<float>(g_, row),
                      {fetch_edge<float>(g_, links_[0]), fetch_edge<float>(g_, links_[1])}};
    first_ += kBatch;
    if (first_ >= __shfl_sync(kAllLanes, edges_.end, turn_))
      first_ = __shfl_sync(kAllLanes, edges_.begin, ++turn_);
    fetch_links();
    return batch;
  }

 private:
  __device__ void fetch_links() {
    count_ = static_cast<int>(
        lesser<int64_t>(kBatch, __shfl_sync(kAllLanes, edges_.end, turn_) - first_));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int e = half * kWarp + lane_id();
      links_[half] = e < count_ ? fetch_link(g_, first_ + e) : Link{};
    }
  }

  const Geometry& g_;
  const int32_t* rows_;
  Row edges_;
  int64_t first_;
  int turn_ = 0;
  int count_;
  Link links_[2];
};

}  // namespace torch_ops::continuous_conv
