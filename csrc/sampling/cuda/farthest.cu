// Farthest points of small clouds, one after the other. A block keeps a cloud in registers, each
// warp a run along the curve, so most warps see from their box that a new sample changes nothing.
#include <array>
#include <vector>

#include "common/choice.h"
#include "sampling/cuda/farthest.cuh"

namespace torch_ops::sampling {
namespace {

constexpr int kMostItems = 8;  // of a thread
template <class T>
constexpr int kMostThreads = 4096 / sizeof(T);

template <class T, int kItems>
__global__ void __launch_bounds__(kMostThreads<T>)
    farthest_kernel(const __grid_constant__ Sampling<T> s) {
  constexpr T kFar = neighbors::Box<T>::kFar;
  // Each warp's best point, twice over, so that a step needs only one barrier.
  __shared__ Pack<T, 2> ranks[2][kWarp];
  const int cloud = blockIdx.x, size = s.size(cloud), count = s.count(cloud),
            warp = threadIdx.x / kWarp;
  if (count == 0) return;
  const T* positions = static_cast<const T*>(s.p.positions);
  int64_t* out = s.p.index + s.p.out_splits[cloud];
  Rank<T> sample{kFar, static_cast<int32_t>(s.p.splits[cloud] + s.p.starts[cloud])};

  neighbors::Spot<T> own[kItems];
  T distance[kItems], low[3] = {kFar, kFar, kFar}, high[3] = {-kFar, -kFar, -kFar};
  bool is_extreme = false;
#pragma unroll
  for (int n = 0; n < kItems; ++n) {
    const int i = (warp * kItems + n) * kWarp + lane_id();
    const int32_t index = s.sorted[s.p.splits[cloud] + min(i, size - 1)].index;
    own[n].index = i < size ? index : neighbors::kNoIndex;
    distance[n] = i < size ? kFar : -1;
    for (int a = 0; a < 3; ++a) {
      own[n].at[a] = positions[int64_t{3} * index + a];  // where the steps find it again, in L1
      low[a] = fmin(low[a], own[n].at[a]), high[a] = fmax(high[a], own[n].at[a]);
    }
    is_extreme |= has_extreme(own[n].at);
  }
  for (int a = 0; a < 3; ++a) low[a] = least_of_lanes(low[a]), high[a] = greatest_of_lanes(high[a]);
  const auto rank_of = [&](int side, int w) -> Rank<T>& {
    return reinterpret_cast<Rank<T>&>(ranks[side][w]);
  };
  if (warp == 0) rank_of(0, lane_id()) = rank_of(1, lane_id()) = {};
  is_extreme = __syncthreads_or(is_extreme);

  Rank<T> best = sample;  // of this warp
  bool leaves_range = false;
  for (int step = 0;; ++step) {
    const T* given = positions + int64_t{3} * sample.index;
    const T at[3] = {given[0], given[1], given[2]};
    if (threadIdx.x == 0) out[step] = sample.index;
    if (step + 1 == count) break;
    if (sample.index == best.index) {
#pragma unroll
      for (int n = 0; n < kItems; ++n)
        distance[n] = own[n].index == sample.index ? -1 : distance[n];
    }
    if ((distance_to_box(at, low, high) < best.distance) | (sample.index == best.index)) {
      Rank<T> mine;
#pragma unroll
      for (int n = 0; n < kItems; ++n) {
        distance[n] = fmin(distance[n], distance_between(own[n].at, at));
        mine.distance = fmax(mine.distance, distance[n]);
      }
#pragma unroll
      for (int n = 0; n < kItems; ++n)
        mine.index = distance[n] == mine.distance ? min(mine.index, own[n].index) : mine.index;
      best = mine.best_of_lanes();
    }
    if (lane_id() == 0) rank_of(step % 2, warp) = best;
    __syncthreads();
    sample = rank_of(step % 2, lane_id()).best_of_lanes();
    leaves_range |= is_out_of_range(sample.distance);
  }
  if (threadIdx.x == 0 && is_extreme && leaves_range) report_fault(s.p.out_of_range, cloud);
}

struct FarthestPlan {
  Choice<bool> in_a_block;

  std::string describe() const {
    return std::string("farthest_point_sample: kernel=") + in_a_block.name;
  }
};

}  // namespace

void farthest_points(const CudaContext& context, const FarthestParams& p) {
  // All that the kernels read of the host's goes over at once, behind the faults.
  constexpr int kStatus = neighbors::kFaults + 1;
  std::vector<int64_t> words(kStatus, kNoFault);
  words.insert(words.end(), p.splits, p.splits + p.clouds + 1);
  words.insert(words.end(), p.out_splits, p.out_splits + p.clouds + 1);
  words.insert(words.end(), p.starts, p.starts + p.clouds);
  int64_t largest = 0;
  words.push_back(0);
  for (int64_t cloud = 0; cloud < p.clouds; ++cloud) {
    const int64_t size = p.splits[cloud + 1] - p.splits[cloud];
    largest = greater(largest, size);
    words.push_back(words.back() + ceil_div(size, kGroup));
  }
  if (largest == 0) return;
  auto* faults = context.scratch<int64_t>(static_cast<int64_t>(words.size()));
  check_cuda(cudaMemcpyAsync(faults, words.data(), words.size() * sizeof(int64_t),
                             cudaMemcpyHostToDevice, context.stream));
  FarthestParams on_device = p;
  on_device.out_of_range = faults + neighbors::kFaults;
  on_device.splits = faults + kStatus;
  on_device.out_splits = on_device.splits + p.clouds + 1;
  on_device.starts = on_device.out_splits + p.clouds + 1;

  const int64_t points = p.splits[p.clouds];
  const RowSplits members{{on_device.splits, true}, p.clouds, points};
  const auto search = neighbors::plain_search(
      p.dtype, {p.positions, p.clouds > 1 ? members : RowSplits{}, points}, faults);
  dispatch<float, double>(p.dtype, [&]<class T>(T) {
    const Sampling<T> s{on_device,
                        static_cast<const neighbors::Point<T>*>(sort_points(context, search)),
                        search, on_device.starts + p.clouds};
    const FarthestPlan plan = planned([&](const Overrides& overrides) {
      return FarthestPlan{choose<bool>(
          overrides,
          {{true, "block", largest <= kMostItems * kMostThreads<T>}, {false, "rounds"}})};
    });
    if (!plan.in_a_block.kernel) return sample_in_rounds(context, s, words.back());
    const int items = largest <= 2 * 512 ? 2 : largest <= 4 * 512 ? 4 : kMostItems;
    launch(context,
           items == 2   ? farthest_kernel<T, 2>
           : items == 4 ? farthest_kernel<T, 4>
                        : farthest_kernel<T, kMostItems>,
           {p.clouds, static_cast<int>(ceil_div(largest, items * kWarp)) * kWarp}, s);
  });
  const auto status = fetch(context, reinterpret_cast<const std::array<int64_t, kStatus>*>(faults));
  *p.bad_point = status[neighbors::kBadPoint], *p.out_of_range = status.back();
}

}  // namespace torch_ops::sampling
