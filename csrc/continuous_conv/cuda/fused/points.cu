// The channels' exponents. A block reads 512 points in 16 sets, a thread one channel of one set.
// The second largest of the sets' maxima counts, so that one outlier does not.
#include "continuous_conv/cuda/fused/points.cuh"

namespace torch_ops::continuous_conv::fused {
namespace {

constexpr int kSets = 16;
constexpr int kSetPoints = 32;
constexpr int kSamples = kSets * kSetPoints;
constexpr int kChannels = 64;  // at a time

// One point from each of kSamples even ranges, at places that no lattice can follow.
__device__ int64_t sampled_point(int sample, int64_t count) {
  if (count <= kSamples) return sample;
  return (int64_t{sample} << 16 | (sample * sample * 0x9e3779b9U) >> 16) * count / (kSamples << 16);
}

template <class T>
__global__ void __launch_bounds__(kSets* kChannels)
    sample_channels_kernel(const __grid_constant__ ScaledPoints first,
                           const __grid_constant__ ScaledPoints second, Tallies tallies) {
  int32_t* rows = &dynamic_shared<int32_t>();
  auto* of_set = reinterpret_cast<int (*)[kChannels]>(rows + kSamples);
  const ScaledPoints& p = blockIdx.x == 0 ? first : second;
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) *tallies.edges = 0;
    block::fill(tallies.exponents, tallies.count, 4 * kNothing);
  }
  if (threadIdx.x < kSamples) rows[threadIdx.x] = p.row_of(sampled_point(threadIdx.x, p.count));

  const int set = threadIdx.x / kChannels, own = threadIdx.x % kChannels;
  int least = -kNothing;
  for (int channel = own; channel - own < p.padded_channels; channel += kChannels) {
    __syncthreads();
    T values[kSetPoints] = {};
#pragma unroll
    for (int n = 0; n < kSetPoints; ++n) {
      const int64_t row = rows[n * kSets + set];
      if (row >= 0 && channel < p.source.channels)
        values[n] = static_cast<const T*>(p.source.data)[row * p.source.channels + channel];
    }
    float most = 0;
#pragma unroll
    for (const T value : values)
      most = isfinite(widen(value)) ? fmaxf(most, fabsf(widen(value))) : most;
    of_set[set][own] = exponent_of(most);
    __syncthreads();
    if (set > 0 || channel >= p.padded_channels) continue;
    int largest = kNothing, next = kNothing;
    for (int s = 0; s < kSets; ++s)
      next = max(next, min(largest, of_set[s][own])), largest = max(largest, of_set[s][own]);
    const int exponent = is_something(next) ? next : largest;
    p.channel_exponents[channel] = exponent;
    if (is_something(exponent)) least = min(least, exponent);
  }

  // A channel that showed only zeros must not outweigh the others in the filter's scale.
  least = block::reduce(least, cg::less<int>());
  for (int channel = own; set == 0 && channel < p.padded_channels; channel += kChannels) {
    if (!is_something(p.channel_exponents[channel]))
      p.channel_exponents[channel] = least == -kNothing ? 0 : least;
  }
}

}  // namespace

void sample_channels(const CudaContext& context, const ScaledPoints& first,
                     const ScaledPoints* second, Tallies tallies) {
  const Grid grid{second != nullptr ? 2 : 1, kSets * kChannels,
                  sizeof(int32_t) * (kSamples + kSets * kChannels)};
  dispatch<Half, BFloat16, float>(first.source.dtype, [&]<class T>(T) {
    launch(context, sample_channels_kernel<T>, grid, first, second != nullptr ? *second : first,
           tallies);
  });
}

}  // namespace torch_ops::continuous_conv::fused
