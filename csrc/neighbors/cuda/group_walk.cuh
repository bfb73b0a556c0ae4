// One walk of the tree for a group of up to 32 queries that are close in space, one to a lane. It
// gives batches of candidates, which hold every point that any of them wants. The lanes change
// roles:
//   at a node they are slots, tested against the box around the queries that entered;
//   at each slot that passes they are queries, which decide whether to enter;
//   at a leaf they are points, tested against the same box. That drops three in four of them.
#pragma once

#include "common/cuda/warp.cuh"
#include "neighbors/probe.h"

namespace torch_ops::neighbors {

// Of one cloud. The sorted positions of the candidates are in the walk's memory.
struct Batch {
  int size;          // 0 ends the walk
  unsigned queries;  // the others want none of them
};

// Candidates come in the tree's order, unless kNearestFirst. All lanes call every function.
template <class P, int kBatch, bool kNearestFirst>
class GroupWalk {
  using T = typename P::Scalar;

 public:
  struct alignas(16) Memory {  // shared
    uint32_t positions[kBatch + kWarp];
    uint32_t ranks[kNearestFirst ? Tree::kMaxLevels + 1 : 1][kWarp];
  };

  P common;  // for the period of the present cloud

  __device__ GroupWalk(const Tree& tree, Memory& memory, const P& probe, bool walks)
      : common(probe),
        tree_(tree),
        memory_(memory),
        probe_(probe),
        columns_(&leaf_of<T>(tree, 0).at[0][lane_id()]),
        waiting_(__ballot_sync(kAllLanes, walks && probe.begin < probe.end)) {}

  // From now on a batch holds one leaf at most.
  __device__ void keep_leaves_apart() { enough_ = 1; }

  // `limit` is the largest distance that this lane still wants. enters(node, s, level, slot,
  // entered) says whether it enters slot s of a node, the `slot`-th of its level.
  template <class Enters>
  __device__ Batch next(T limit, const Enters& enters) {
    __syncwarp();
    if (size_ > kBatch) memory_.positions[lane_id()] = memory_.positions[kBatch + lane_id()];
    size_ = max(size_ - kBatch, 0);
    if (size_ == 0) queries_ = 0;
    __syncwarp();
    if (kNearestFirst) reach_ = greatest_of_lanes(holds_this_lane(boxed_) ? limit : T(0));

    unsigned last = 0;
    while (size_ < enough_) {
      if (open_ != 0 && level_ == 1) {
        do {
          last = sift(pick(), enters);
        } while (open_ != 0 && size_ < enough_);
        continue;
      }
      if (open_ != 0) {
        const int s = pick();
        const uint32_t slot = number_ * kFan + s;
        const unsigned lanes =
            __ballot_sync(kAllLanes, enters(*node_, s, level_, slot, holds_this_lane(entered_)));
        if (lanes == 0) continue;
        if (lane_id() == level_) saved_open_ = open_, saved_entered_ = entered_;
        --level_, number_ = slot, entered_ = lanes;
      } else if (level_ < top_) {
        climb();
        continue;
      } else if (size_ == 0 && waiting_ != 0) {
        start_cloud();
      } else {
        break;
      }
      open_node(limit);
    }
    __syncwarp();
    const Batch batch{min(size_, kBatch), queries_};
    queries_ = last;  // for what is left over
    return batch;
  }

 private:
  // At the lowest node that holds all of it.
  __device__ void start_cloud() {
    const int first = __ffs(waiting_) - 1;
    const uint32_t begin = __shfl_sync(kAllLanes, probe_.begin, first);
    entered_ = __ballot_sync(kAllLanes, probe_.begin == begin) & waiting_;
    waiting_ ^= entered_;
    common.begin = greatest_of_lanes(begin);
    common.end = greatest_of_lanes(lane_id() == first ? probe_.end : 0);
    if constexpr (P::kIsPeriodic) {
      for (int a = 0; a < 3; ++a)
        common.period[a] = __shfl_sync(kAllLanes, probe_.period[a], first);
    }
    level_ = top_ = max((31 - __clz(common.begin ^ (common.end - 1))) / 5, 1);
    number_ = common.begin >> 5 >> 5 * level_;
  }

  __device__ void open_node(T limit) {
    if (entered_ != boxed_) {
      boxed_ = entered_;
      const bool is_in = holds_this_lane(boxed_);
      for (int a = 0; a < 3; ++a) {
        low_[a] = least_of_lanes(is_in ? probe_.at[a] : Box<T>::kFar);
        high_[a] = greatest_of_lanes(is_in ? probe_.at[a] : -Box<T>::kFar);
      }
      reach_ = greatest_of_lanes(is_in ? limit : T(0));
    }
    node_ = &node_of<T>(tree_, level_, number_);
    const int s = lane_id();
    open_ = __ballot_sync(kAllLanes, common.in_cloud(level_, number_ * kFan + s) &
                                         (common.nearest(*node_, s, low_, high_) <= reach_));
    if constexpr (kNearestFirst) {
      const int middle = (__ffs(entered_) + 30 - __clz(entered_)) / 2;
      for (int a = 0; a < 3; ++a) common.at[a] = __shfl_sync(kAllLanes, probe_.at[a], middle);
      memory_.ranks[level_][s] = rank_ = (common.remoteness(*node_, s) & ~(kFan - 1)) | s;
    }
  }

  __device__ void climb() {
    ++level_, number_ /= kFan;
    node_ = &node_of<T>(tree_, level_, number_);
    open_ = greatest_of_lanes(lane_id() == level_ ? saved_open_ : 0);
    entered_ = greatest_of_lanes(lane_id() == level_ ? saved_entered_ : 0);
    if constexpr (kNearestFirst) rank_ = memory_.ranks[level_][lane_id()];
  }

  __device__ int pick() {
    const int s = kNearestFirst ? least_of_lanes(holds_this_lane(open_) ? rank_ : ~0U) % kFan
                                : __ffs(open_) - 1;
    open_ ^= 1U << s;
    return s;
  }

  // Adds a leaf's candidates, and returns the queries that entered it. Its points are loaded before
  // that is known, so that the two waits overlap.
  template <class Enters>
  __device__ unsigned sift(int s, const Enters& enters) {
    const uint32_t leaf = number_ * kFan + s, position = leaf * kFan + lane_id();
    const T* own = columns_ + size_t{leaf} * (sizeof(Leaf<T>) / sizeof(T));
    const T at[3] = {own[0], own[kFan], own[2 * kFan]};
    const unsigned queries = __ballot_sync(kAllLanes, enters(*node_, s, 1, leaf, true)) & entered_;
    const bool passes = (queries != 0) & (position - common.begin < common.end - common.begin) &
                        (common.nearest(at, at, low_, high_) <= reach_);
    const unsigned passing = __ballot_sync(kAllLanes, passes);
    if (passes) memory_.positions[size_ + rank_among(passing)] = position;
    size_ += __popc(passing);
    if (passing != 0) queries_ |= queries;
    return queries;
  }

  const Tree& tree_;
  Memory& memory_;
  const P& probe_;
  const T* columns_;  // this lane's x in the first leaf
  unsigned waiting_;  // queries whose cloud has not been started
  int enough_ = kBatch;
  int size_ = 0;  // of the batch so far
  unsigned queries_ = 0;

  const Node<T>* node_ = nullptr;
  uint32_t number_ = 0;
  int level_ = 0, top_ = 0;
  unsigned open_ = 0;  // the node's slots that are still to be tried
  unsigned entered_ = 0;
  uint32_t rank_ = 0;                            // of this lane's slot
  unsigned saved_open_ = 0, saved_entered_ = 0;  // lane l keeps those of level l

  unsigned boxed_ = 0;  // the queries that the box is around
  T low_[3] = {}, high_[3] = {}, reach_ = 0;
};

}  // namespace torch_ops::neighbors
