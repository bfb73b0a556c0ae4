// The points that may be among one query's k nearest. They are gathered in any order, and ranked
// only when there are too many, which costs far fewer branches than a heap.
#pragma once

#include <algorithm>
#include <vector>

#include "neighbors/cpu/walk.h"

namespace torch_ops::neighbors {

template <class T>
class Candidates {
 public:
  // Nothing from here on can be among the k.
  Candidate<T> bound;

  void start(int64_t k, T reach) {
    k_ = k, size_ = 0, bound = {std::fabs(reach), kNoIndex};  // a radius may be -0
    const auto room = static_cast<size_t>(crowd() + kFan + kLanes);
    if (distance_.size() >= room) return;
    distance_.resize(room), index_.resize(room), ranked_.resize(room);
  }

  int64_t size() const { return size_; }
  bool is_enough() const { return size_ >= k_; }

  // Adds the points of leaf n that are better than the bound.
  template <class P>
  void add(const P& probe, const Tree& tree, uint32_t n) {
    const Leaf<T>& leaf = leaf_of<T>(tree, n);
    const Key reach = bit_cast<Key>(bound.distance);
    const int32_t last = bound.index;
    alignas(64) Key distance[kFan];
    uint32_t slots = slots_where([&](int s) {
      distance[s] = bit_cast<Key>(probe.distance(leaf, s));
      return is_before(distance[s], leaf.index[s], reach, last);
    });
    int64_t size = size_;
    for (slots &= eligible(probe, leaf, 0, n); slots != 0; ++size) {
      const int s = take_lowest(slots);
      distance_[size] = distance[s];
      index_[size] = leaf.index[s];
    }
    size_ = size;
    if (size_ > crowd()) tighten();
  }

  // Keeps the k best, of at least as many, and lowers the bound to the last of them.
  void tighten() {
    rank(false);
    size_ = k_;
    bound = ranked_[k_ - 1];
    for (int64_t i = 0; i < k_; ++i)
      distance_[i] = bit_cast<Key>(ranked_[i].distance), index_[i] = ranked_[i].index;
  }

  // The k best in order, of at least as many.
  const Candidate<T>* sorted() {
    rank(true);
    return ranked_.data();
  }

 private:
  // Distances are not negative, so their bits order as they do.
  using Key = std::make_signed_t<Bits<T>>;
  static constexpr int kLanes = 16;
  static constexpr int64_t kMostToCount = 384;

  // Candidate's order, without a branch.
  static bool is_before(Key distance, int32_t index, Key other_distance, int32_t other_index) {
    return distance - (index < other_index ? 1 : 0) < other_distance;
  }

  int64_t crowd() const { return 3 * k_ + kFan; }

  // Puts the k best first in ranked_, with the k-th in its place.
  void rank(bool in_order) {
    if (size_ <= kMostToCount) return rank_by_counting();
    for (int64_t i = 0; i < size_; ++i) ranked_[i] = {bit_cast<T>(distance_[i]), index_[i]};
    std::nth_element(ranked_.begin(), ranked_.begin() + k_ - 1, ranked_.begin() + size_);
    if (in_order) std::sort(ranked_.begin(), ranked_.begin() + k_ - 1);
  }

  // A candidate's rank is the number of better ones. That is quadratic, but all in vectors.
  void rank_by_counting() {
    const Key* distance = distance_.data();
    const int32_t* index = index_.data();
    for (int64_t first = 0; first < size_; first += kLanes) {
      int32_t ranks[kLanes] = {};
      for (int64_t j = 0; j < size_; ++j) {
#pragma omp simd
        for (int i = 0; i < kLanes; ++i)
          ranks[i] += is_before(distance[j], index[j], distance[first + i], index[first + i]);
      }
      for (int64_t i = first; i < lesser(first + kLanes, size_); ++i)
        ranked_[ranks[i - first]] = {bit_cast<T>(distance[i]), index[i]};
    }
  }

  int64_t k_ = 0;
  int64_t size_ = 0;
  std::vector<Key> distance_;
  std::vector<int32_t> index_;
  std::vector<Candidate<T>> ranked_;
};

}  // namespace torch_ops::neighbors
