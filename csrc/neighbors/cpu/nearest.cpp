// k nearest neighbours. The last few queries say how far the next one's k-th neighbour is likely to
// be. A query that finds k points within that guess is done, exactly. Any other looks further.
#include "neighbors/cpu/candidates.h"
#include "neighbors/cpu/shortlist.h"

namespace torch_ops::neighbors {
namespace {

// Nearer boxes go first, and those beyond the candidates' bound are left out. It lowers that bound
// once there are `enough` of them, and now and then after that.
template <class P, class T>
void search_alone(const P& probe, const Tree& tree, int64_t enough, Candidates<T>& found) {
  struct Bounds {
    T distance[kFan];
    const int32_t* first;
  };
  std::array<Bounds, Tree::kMaxLevels + 1> levels;
  const auto open = [&](int level, uint32_t n) {
    const Node<T>& node = node_of<T>(tree, level, n);
    for (int s = 0; s < kFan; ++s) levels[level].distance[s] = probe.nearest(node, s);
    levels[level].first = node.first;
    return eligible(probe, node, level, n);
  };
  const auto pick = [&](int level, uint32_t& slots) {
    const Bounds& bounds = levels[level];
    Candidate<T> least = found.bound;
    slots &= slots_where([&](int s) { return bounds.distance[s] <= least.distance; });
    int next = -1;
    for (uint32_t rest = slots; rest != 0;) {
      const int s = take_lowest(rest);
      const Candidate<T> box{bounds.distance[s], bounds.first[s]};
      if (box < least) least = box, next = s;
    }
    if (next >= 0) slots &= ~(1U << next);
    return next;
  };
  walk(tree, open, pick, [&](uint32_t n) {
    found.add(probe, tree, n);
    if (found.size() < enough) return;
    found.tighten();
    enough = 2 * found.size();
  });
}

// One thread's search through a run of queries.
template <class P>
class Searcher {
 public:
  Searcher(const SearchParams& p, const Tree& tree, const SearchResult& out)
      : p_(p), tree_(tree), out_(out), shortlist_(p, tree) {}

  void run(int64_t begin, int64_t end) {
    search(P(p_, tree_, begin), false);  // for a first guess
    shortlist_.run(
        begin + 1, end, [&](Row group) { return request(group); },
        [&](const P& probe, bool is_listed) { search(probe, is_listed); });
  }

 private:
  using T = typename P::Scalar;

  // How much further than usual a k-th neighbour can be. The volume that holds k random points
  // varies by 1 / sqrt(k) of itself.
  static T margin(int64_t k) {
    const T squared = 1 + 2 / std::sqrt(static_cast<T>(k));
    return P::kIsSquared ? squared : std::sqrt(squared);
  }

  typename Shortlist<P>::Request request(Row group) const {
    int64_t longest = 1;
    for (int64_t n = group.begin; n < group.end; ++n) {
      const int64_t* splits = out_.row_splits + shortlist_.query(n).index;
      longest = greater(longest, splits[1] - splits[0]);
      __builtin_prefetch(out_.index + splits[0], 1);
      __builtin_prefetch(static_cast<T*>(out_.distance) + splits[0], 1);
    }
    const T reach = 2 * margin(longest) * typical_;
    return {p_.has_radius ? lesser(reach, shortlist_.limit_of(group)) : reach,
            static_cast<size_t>(96 + longest)};
  }

  void search(const P& probe, bool is_listed) {
    const int64_t first = out_.row_splits[probe.row];
    const int64_t k = out_.row_splits[probe.row + 1] - first;
    if (k == 0) return;
    const T limit = p_.has_radius ? probe.limit : Box<T>::kFar;
    const auto finds_enough = [&](T reach, bool in_shortlist) {
      found_.start(k, reach);
      if (in_shortlist) {
        shortlist_.for_each_leaf(probe, reach, [&](uint32_t n) { found_.add(probe, tree_, n); });
      } else {
        search_alone(probe, tree_, reach < Box<T>::kFar ? 2 * k + 4 : k, found_);
      }
      return found_.is_enough();
    };
    // A row that the radius ends before k reaches about as far as the radius.
    const bool is_guessed = typical_ >= 0 && !(p_.has_radius && k < p_.k);
    const T guess = is_guessed ? lesser(margin(k) * typical_, limit) : limit;
    const T listed = lesser(shortlist_.reach(), limit);
    const bool is_done =
        !is_listed ? finds_enough(guess, false)
                   : (guess < listed && finds_enough(guess, true)) || finds_enough(listed, true);
    if (!is_done) finds_enough(limit, false);
    const Candidate<T>* best = found_.sorted();
    for (int64_t i = 0; i < k; ++i) {
      out_.index[first + i] = best[i].index;
      static_cast<T*>(out_.distance)[first + i] = best[i].distance;
    }
    // The mean forgets slowly, but not so an outlier's distance.
    const T last = best[k - 1].distance;
    typical_ = typical_ < 0 || typical_ > 256 * last ? last : T(0.75) * typical_ + T(0.25) * last;
  }

  const SearchParams& p_;
  const Tree& tree_;
  const SearchResult& out_;

  T typical_ = -1;  // the distance of the last queries' k-th neighbours, once there are any
  Shortlist<P> shortlist_;
  Candidates<T> found_;
};

}  // namespace

void list_nearest(const CpuContext& /*context*/, const SearchParams& p, const Tree& tree,
                  const SearchResult& out) {
  for_each_run(p, [&]<class P>(std::type_identity<P>, int64_t begin, int64_t end) {
    Searcher<P>(p, tree, out).run(begin, end);
  });
}

}  // namespace torch_ops::neighbors
