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
  static constexpr int kLeaves = 2;  // that are loaded together
  static_assert(kLeaves * kWarp <= kBatch);

 public:
  struct alignas(16) Memory {  // shared
    uint32_t positions[kBatch + kLeaves * kWarp];
    uint32_t ranks[kNearestFirst ? Tree::kMaxLevels + 1 : 1][kWarp];
  };

  P common;  // for the period of the present cloud

  __device__ GroupWalk(const Tree& tree, Memory& memory, const P& probe, bool walks)
      : common(probe),
        tree_(tree),
        memory_(memory),
        probe_(probe),

        waiting_(__ballot_sync(kAllLanes, walks && probe.begin < probe.end)) {}

  // From now on the leaves of a batch are of one node.
  __device__ void keep_leaves_apart() { enough_ = 1; }

  // This lane wants what comes before `limit`. enters(node, s, level, slot, entered) says whether
  // it enters slot s of a node, the `slot`-th of its level.
  template <class Enters>
  __device__ Batch next(Candidate<T> limit, const Enters& enters) {
    __syncwarp();
    size_ = max(size_ - kBatch, 0);
    for (int n = 0; n < kLeaves; ++n) {
      const int c = n * kWarp + lane_id();
      if (c < size_) memory_.positions[c] = memory_.positions[kBatch + c];
    }
    unsigned queries = size_ > 0 ? entered_ : 0;
    __syncwarp();
    if (kNearestFirst) find_reach(limit);

    while (size_ < enough_) {
      if (open_ != 0 && level_ == 1) {
        const int before = size_;
        sift_leaves(enters);
        queries |= size_ > before ? entered_ : 0;
        continue;
      }
      if (open_ != 0) {
        const unsigned s = take_slot();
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
    return {min(size_, kBatch), queries};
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

  __device__ void find_reach(Candidate<T> limit) {
    const bool is_in = holds_this_lane(boxed_);
    reach_.distance = greatest_of_lanes(is_in ? limit.distance : T(0));
    if constexpr (kNearestFirst)
      reach_.index =
          greatest_of_lanes(is_in && limit.distance == reach_.distance ? limit.index : 0);
  }

  __device__ bool is_in_reach(T distance, int32_t index) const {
    return (distance <= reach_.distance) &
           (!kNearestFirst | (distance < reach_.distance) | (index < reach_.index));
  }

  __device__ void open_node(Candidate<T> limit) {
    if (entered_ != boxed_) {
      boxed_ = entered_;
      const bool is_in = holds_this_lane(boxed_);
      for (int a = 0; a < 3; ++a) {
        low_[a] = least_of_lanes(is_in ? probe_.at[a] : Box<T>::kFar);
        high_[a] = greatest_of_lanes(is_in ? probe_.at[a] : -Box<T>::kFar);
      }
      find_reach(limit);
    }
    node_ = &node_of<T>(tree_, level_, number_);
    const int s = lane_id();
    open_ = __ballot_sync(kAllLanes,
                          common.in_cloud(level_, number_ * kFan + s) &
                              is_in_reach(common.nearest(*node_, s, low_, high_), node_->first[s]));
    if constexpr (kNearestFirst) {
      rank_ = s;
      if (__popc(open_) < 2) return;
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
    if (kNearestFirst && open_ != 0) rank_ = memory_.ranks[level_][lane_id()];
  }

  __device__ unsigned take_slot() {
    const unsigned s = kNearestFirst ? least_of_lanes(holds_this_lane(open_) ? rank_ : ~0U) % kFan
                                     : __ffs(open_) - 1;
    open_ ^= 1U << s;
    return s;
  }

  // Adds the candidates of the node's leaves until there are enough.
  template <class Enters>
  __device__ void sift_leaves(const Enters& enters) {
    const uint32_t first = number_ * kFan * kFan + lane_id();
    const Spot<T>* spots = static_cast<const Spot<T>*>(tree_.nodes[0]) + first;
    const auto sift = [&](unsigned s, const Spot<T>& spot) {
      const uint32_t position = first + s * kFan;
      const bool passes = (position - common.begin < common.end - common.begin) &
                          is_in_reach(common.nearest(spot.at, spot.at, low_, high_), spot.index);
      const unsigned passing = __ballot_sync(kAllLanes, passes);
      const int count = __popc(passing);
      // Asking the queries costs more than a few candidates do.
      if (count > 12 &&
          (__ballot_sync(kAllLanes, enters(*node_, s, 1, position / kFan, true)) & entered_) == 0)
        return;
      if (passes) memory_.positions[size_ + rank_among(passing)] = position;
      size_ += count;
    };
    do {
      const unsigned s = take_slot();
      const Spot<T> spot = spots[s * kFan];
      if (open_ == 0) return sift(s, spot);
      const unsigned next = take_slot();
      const Spot<T> next_spot = spots[next * kFan];
      sift(s, spot);
      sift(next, next_spot);
    } while (open_ != 0 && size_ < enough_);
  }

  const Tree& tree_;
  Memory& memory_;
  const P& probe_;

  unsigned waiting_;  // queries whose cloud has not been started
  int enough_ = kBatch;
  int size_ = 0;  // of the batch so far

  const Node<T>* node_ = nullptr;
  uint32_t number_ = 0;
  int level_ = 0, top_ = 0;
  unsigned open_ = 0;  // the node's slots that are still to be tried
  unsigned entered_ = 0;
  uint32_t rank_ = 0;                            // of this lane's slot
  unsigned saved_open_ = 0, saved_entered_ = 0;  // lane l keeps those of level l

  unsigned boxed_ = 0;  // the queries that the box is around
  T low_[3] = {}, high_[3] = {};
  Candidate<T> reach_;  // the last of their limits
};

}  // namespace torch_ops::neighbors
