// Farthest points of large clouds, many in each round, with exactly the result of taking them one
// by one.
//
// Say that no point which beats p is nearer to p than to the samples. Then no earlier sample will
// change the distance of p, nor will p change theirs, so p can be taken at once. The distances at
// which the samples are taken fall, so sorting by them restores their order. Those that exceed
// every distance that is left are the first ones, and the rounds end when there are enough of them.
//
// A block takes a group of 32 leaves of 32 points, in turn with others. It tries the best point of
// each leaf against boxes; after a barrier for the whole grid, it applies the round's samples.
#include "sampling/cuda/farthest.cuh"

namespace torch_ops::sampling {
namespace {

constexpr int kThreads = 256;
constexpr int kLeaves = kGroup / kThreads;  // of a warp

// Of a leaf or a group.
template <class T>
struct alignas(16) Summary {
  T low[3], high[3];
  Rank<T> best;

  __device__ bool may_be_changed_by(const T (&at)[3]) const {
    return distance_to_box(at, low, high) < best.distance;
  }

  // Of all lanes.
  __device__ void join_boxes() {
    for (int a = 0; a < 3; ++a)
      low[a] = least_of_lanes(low[a]), high[a] = greatest_of_lanes(high[a]);
  }
};

struct alignas(16) GroupState {
  int32_t cloud;   // or -1, once that has enough samples
  int32_t seen;    // of the cloud's samples
  unsigned taken;  // the leaves whose best point has just become one
};

struct CloudState {
  int32_t samples;
  int32_t settled[2];  // by the round's parity: the samples that beat every point that is left
  int32_t is_extreme;
};

template <class T>
struct Rounds {
  using Sample = Pack<T, 4>;  // a position, and the distance at which it was taken
  static constexpr T kFar = neighbors::Box<T>::kFar;

  Sampling<T> s;
  int groups;
  GroupState* states;              // [groups]
  Summary<T>* summaries;           // [groups]
  Summary<T>* leaves;              // [groups, 32]
  neighbors::Spot<T>* best_spots;  // [groups, 32]
  T* distances;                    // [groups, kGroup]
  Sample* samples;                 // [points], by cloud
  T* keys;               // [points, 3]: positions that sort the samples to the front of their cloud
  CloudState* clouds;    // zeros
  int* last_busy_round;  // zero

  // This lane's point of the warp's n-th leaf. Past the cloud's end that is its last, with no
  // index.
  __device__ neighbors::Spot<T> spot(int group, int cloud, int n) const {
    const int i = (group - s.group_splits[cloud]) * kGroup + leaf(n) * kWarp + lane_id(),
              size = s.size(cloud);
    const neighbors::Point<T> point = s.sorted[s.p.splits[cloud] + min(i, size - 1)];
    return {{point.at[0], point.at[1], point.at[2]}, i < size ? point.index : neighbors::kNoIndex};
  }

  __device__ static int leaf(int n) { return threadIdx.x / kWarp * kLeaves + n; }
  __device__ T& distance(int group, int n) const {
    return distances[int64_t{group} * kGroup + leaf(n) * kWarp + lane_id()];
  }

  __device__ void take(int cloud, const neighbors::Spot<T>& point, T distance) const {
    samples[s.p.splits[cloud] + atomicAdd(&clouds[cloud].samples, 1)] = {point.at[0], point.at[1],
                                                                         point.at[2], distance};
    keys[int64_t{3} * point.index] = -fmin(distance, std::numeric_limits<T>::max());
  }

  __device__ void start(int group) const {
    __shared__ Summary<T> own[kWarp];
    const auto cloud = static_cast<int>(
        partition_point(s.p.clouds, [&](uint32_t n) { return s.group_splits[n + 1] <= group; }));
    for (int n = 0; n < kLeaves; ++n) {
      const neighbors::Spot<T> point = spot(group, cloud, n);
      const auto& [x, y, z] = point.at;
      const bool exists = point.index != neighbors::kNoIndex;
      const bool is_first = point.index == s.p.splits[cloud] + s.p.starts[cloud];
      if (has_extreme(point.at)) clouds[cloud].is_extreme = 1;
      for (int a = 0; exists && a < 3; ++a)
        keys[int64_t{3} * point.index + a] = a == 0 ? 1 + point.index : 0;
      if (is_first) take(cloud, point, kFar);
      distance(group, n) = exists && !is_first ? kFar : -1;
      Summary<T> summary{{x, y, z}, {x, y, z}, {kFar}};
      summary.join_boxes();
      if (lane_id() == 0) leaves[group * kWarp + leaf(n)] = own[leaf(n)] = summary;
    }
    __syncthreads();
    Summary<T> summary = own[lane_id()];
    summary.join_boxes();
    if (threadIdx.x == 0) summaries[group] = summary, states[group] = {cloud, 0, 0};
    __syncthreads();
  }

  // Brings the distances up to date with the new samples.
  __device__ void update(int group, int round) const {
    __shared__ Sample near[kThreads];
    __shared__ int nearby;
    __shared__ Rank<T> bests[kWarp];
    const GroupState state = states[group];
    const Summary<T> summary = summaries[group];
    const int cloud = state.cloud;
    if (cloud < 0) return;
    const CloudState progress = clouds[cloud];
    const bool is_done = progress.settled[round % 2] >= s.count(cloud);
    if (threadIdx.x == 0) nearby = 0;
    __syncthreads();
    if (threadIdx.x == 0) {
      states[group] = {is_done ? -1 : cloud, progress.samples, 0};
      if (!is_done) *last_busy_round = round;
    }
    if (is_done) return;

    neighbors::Spot<T> points[kLeaves];
    T own[kLeaves];
    bool is_loaded = false;
    int listed = 0;
    for (int first = state.seen; first < progress.samples; first += kThreads) {
      bool is_near = false;
      if (first + threadIdx.x < progress.samples) {
        const Sample sample = samples[s.p.splits[cloud] + first + threadIdx.x];
        is_near = summary.may_be_changed_by({sample.at[0], sample.at[1], sample.at[2]});
        if (is_near) near[atomicAdd(&nearby, 1) - listed] = sample;
      }
      const int count = __syncthreads_count(is_near);
      listed += count;
      if (!is_loaded && (count > 0 || state.taken != 0 || round == 1)) {
        is_loaded = true;
#pragma unroll
        for (int n = 0; n < kLeaves; ++n) {
          points[n] = spot(group, cloud, n), own[n] = distance(group, n);
          if ((state.taken >> leaf(n) & 1) != 0 &&
              points[n].index == leaves[group * kWarp + leaf(n)].best.index)
            own[n] = -1;
        }
      }
      for (int i = 0; i < count; ++i) {
        const Sample sample = near[i];
        for (int n = 0; n < kLeaves; ++n)
          own[n] = fmin(own[n],
                        distance_between(points[n].at, {sample.at[0], sample.at[1], sample.at[2]}));
      }
      if (count > 0) __syncthreads();
    }
    if (!is_loaded) return;

#pragma unroll
    for (int n = 0; n < kLeaves; ++n) {
      distance(group, n) = own[n];
      const Rank<T> best = Rank<T>{own[n], points[n].index}.best_of_lanes();
      if (lane_id() == 0) leaves[group * kWarp + leaf(n)].best = bests[leaf(n)] = best;
      if (own[n] >= 0 && points[n].index == best.index)
        best_spots[group * kWarp + leaf(n)] = points[n];
    }
    __syncthreads();
    const Rank<T> best = bests[lane_id()].best_of_lanes();
    if (threadIdx.x == 0) summaries[group].best = best;
  }

  // Whether a leaf of another of the groups [begin, end) stands in the way. The lanes are groups,
  // from this one's neighbours on, and then the leaves of those that might.
  __device__ bool is_held_back(const T (&at)[3], Rank<T> rank, int group, int begin,
                               int end) const {
    constexpr int kInFlight = 4, kStep = kInFlight * kWarp;
    const auto holds_back = [&](const Summary<T>& other) {
      return other.best.beats(rank) & other.may_be_changed_by(at);
    };
    const int steps = (end - begin + kStep - 1) / kStep;
    for (int step = 0; step < steps; ++step) {
      const int first = begin + ((group - begin) / kStep + step) % steps * kStep;
      unsigned suspects[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const int other = first + n * kWarp + lane_id();
        suspects[n] = __ballot_sync(kAllLanes, holds_back(summaries[min(other, end - 1)]) &
                                                   (other < end) & (other != group));
      }
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        while (suspects[n] != 0) {
          const Summary<T>* of_lane = leaves + (first + n * kWarp) * kWarp + lane_id();
          const int a = take_last(suspects[n]), b = suspects[n] != 0 ? take_last(suspects[n]) : a;
          if (__any_sync(kAllLanes,
                         holds_back(of_lane[a * kWarp]) | holds_back(of_lane[b * kWarp])))
            return true;
        }
      }
    }
    return false;
  }

  // Takes the samples that can be, and counts this group's share of the settled ones.
  __device__ void select(int group, int round) const {
    const int cloud = states[group].cloud, seen = states[group].seen;
    const Summary<T> sibling = leaves[group * kWarp + lane_id()];
    if (cloud < 0) return;
    const neighbors::Spot<T> best =
        sibling.best.distance >= 0 ? best_spots[group * kWarp + lane_id()] : neighbors::Spot<T>{};
    const auto begin = static_cast<int>(s.group_splits[cloud]),
               end = static_cast<int>(s.group_splits[cloud + 1]);
    if (group == begin && threadIdx.x == 0) clouds[cloud].settled[(round + 1) % 2] = 0;
    for (int l = threadIdx.x / kWarp; l < kWarp; l += kThreads / kWarp) {
      const auto of_leaf = [&](auto value) { return __shfl_sync(kAllLanes, value, l); };
      const T at[3] = {of_leaf(best.at[0]), of_leaf(best.at[1]), of_leaf(best.at[2])};
      const Rank<T> rank{of_leaf(sibling.best.distance), of_leaf(best.index)};
      if (rank.distance < 0 ||
          __any_sync(kAllLanes, sibling.best.beats(rank) & sibling.may_be_changed_by(at)) ||
          is_held_back(at, rank, group, begin, end) || lane_id() != l)
        continue;
      take(cloud, best, rank.distance);
      atomicOr(&states[group].taken, 1U << l);
    }

    const int first = (group - begin) * kGroup;
    if (seen < s.count(cloud) || first >= seen) return;
    T left = -1;
    for (int other = begin + threadIdx.x; other < end; other += kThreads)
      left = fmax(left, summaries[other].best.distance);
    left = block::reduce(left, cg::greater<T>());
    int settled = 0;
    for (int i = first + threadIdx.x; i < min(first + kGroup, seen); i += kThreads)
      settled += samples[s.p.splits[cloud] + i].at[3] > left ? 1 : 0;
    settled = sum_lanes(settled, kWarp);
    if (lane_id() == 0 && settled > 0) atomicAdd(&clouds[cloud].settled[round % 2], settled);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) rounds_kernel(const __grid_constant__ Rounds<T> r) {
  const auto for_all_groups = [&](const auto& body) {
    for (int group = blockIdx.x; group < r.groups; group += gridDim.x) body(group);
    cg::this_grid().sync();
  };
  for_all_groups([&](int group) { r.start(group); });
  for (int round = 1;; ++round) {
    for_all_groups([&](int group) { r.update(group, round); });
    if (*r.last_busy_round != round) return;
    for_all_groups([&](int group) { r.select(group, round + 1); });
  }
}

template <class T>
struct WriteSamples {
  Rounds<T> r;
  const neighbors::Point<T>* by_key;

  __device__ void operator()(int64_t i) const {
    const neighbors::Point<T> point = by_key[i];
    const int64_t place = i - r.s.p.splits[point.cloud];
    if (place >= r.s.count(point.cloud)) return;
    // An overflow can tie with the first sample.
    r.s.p.index[r.s.p.out_splits[point.cloud] + place] =
        place > 0 ? point.index : i + r.s.p.starts[point.cloud];
    if (place > 0 && r.clouds[point.cloud].is_extreme != 0 && is_out_of_range(-point.at[0]))
      report_fault(r.s.p.out_of_range, point.cloud);
  }
};

}  // namespace

template <class T>
void sample_in_rounds(const CudaContext& context, const Sampling<T>& s, int64_t groups) {
  const int64_t points = s.search.points.size;
  auto* clouds = context.scratch<CloudState>(s.p.clouds + 1);
  check_cuda(cudaMemsetAsync(clouds, 0, (s.p.clouds + 1) * sizeof(CloudState), context.stream));
  const Rounds<T> r{s,
                    static_cast<int>(groups),
                    context.scratch<GroupState>(groups),
                    context.scratch<Summary<T>>(groups),
                    context.scratch<Summary<T>>(groups * kWarp),
                    context.scratch<neighbors::Spot<T>>(groups * kWarp),
                    context.scratch<T>(groups * kGroup),
                    context.scratch<Pack<T, 4>>(points),
                    context.scratch<T>(3 * points),
                    clouds,
                    &clouds[s.p.clouds].samples};
  const int64_t blocks =
      lesser<int64_t>(groups, resident_blocks(context, rounds_kernel<T>, kThreads, 0));
  launch_cooperative(context, rounds_kernel<T>, {blocks, kThreads}, r);
  neighbors::SearchParams by_key = s.search;
  by_key.points.positions = r.keys;
  for_each(
      context, points,
      WriteSamples<T>{r, static_cast<const neighbors::Point<T>*>(sort_points(context, by_key))});
}

template void sample_in_rounds(const CudaContext&, const Sampling<float>&, int64_t);
template void sample_in_rounds(const CudaContext&, const Sampling<double>&, int64_t);

}  // namespace torch_ops::sampling
