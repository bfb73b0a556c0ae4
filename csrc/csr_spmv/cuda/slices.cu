// Products with a matrix whose rows are short and even, as those of meshes and stencils are.
//
// A slice is 32 / lanes adjacent rows, and a warp takes a few slices. It copies their values into
// shared memory, and then `lanes` lanes walk along each row. So the lanes of a load read the same
// entry of neighbouring rows, whose x lies together.
//
// Each lane's part of the structure is a list of words: where its row starts among the slice's
// values, and then its columns, counted from the slice's lowest and padded with 0. Slices with the
// same lists share one copy, so a regular matrix moves little more than its values.
#include "common/cuda/cp_async.cuh"
#include "common/cuda/warp.cuh"
#include "csr_spmv/cuda/slices.cuh"

namespace torch_ops::csr_spmv {
namespace {

constexpr int kWarps = 4;

template <class T, class Word, int kLanes>
__global__ void __launch_bounds__(kWarps* kWarp)
    slices_kernel(const __grid_constant__ Product p, Slices s, int per_warp, int room) {
  using A = Acc<T>;
  constexpr int kVector = 16 / sizeof(T);
  extern __shared__ uint4 shared[];
  T* staged = reinterpret_cast<T*>(shared) + threadIdx.x / kWarp * room;
  const int first = (blockIdx.x * kWarps + threadIdx.x / kWarp) * per_warp;
  const int count = min(per_warp, s.count - first);
  if (count <= 0) return;
  const Slices::Slice own = s.slices[first + min(lane_id(), count)];

  // Whole aligned vectors, except at the two ends of the values.
  const T* values = static_cast<const T*>(p.values);
  const int end = __shfl_sync(kAllLanes, own.first_entry, count);
  int origin = __shfl_sync(kAllLanes, own.first_entry, 0);
  origin -= reinterpret_cast<uintptr_t>(values + origin) % 16 / sizeof(T);
  if (origin >= 0 && end + kVector <= p.matrix.entries) {
#pragma unroll 1
    for (int e = origin + lane_id() * kVector; e < end; e += kWarp * kVector)
      copy_async(staged + (e - origin), values + e);
  } else {
#pragma unroll 1
    for (int e = max(origin, 0) + lane_id(); e < end; e += kWarp) staged[e - origin] = values[e];
  }

  for (int n = 0; n < count; ++n) {
    const unsigned first_column = __shfl_sync(kAllLanes, own.first_column, n);
    const int chunks = __shfl_sync(kAllLanes, own.chunks, n);
    const Chunk<Word>* pattern = static_cast<const Chunk<Word>*>(s.patterns) +
                                 int64_t{__shfl_sync(kAllLanes, own.pattern, n)} * kWarp +
                                 lane_id();
    Chunk<Word> words = *pattern;
    // A row ends where the next one starts.
    const int start = __shfl_sync(kAllLanes, own.first_entry, n) + words[0];
    const int next_row = __shfl_down_sync(kAllLanes, start, kLanes % kWarp);
    const int next_slice = __shfl_sync(kAllLanes, own.first_entry, n + 1);
    int e = start + lane_id() % kLanes - kLanes - origin;
    const int stop = (lane_id() < kWarp - kLanes ? next_row : next_slice) - origin;

    A sum = 0;
    const auto add_chunk = [&](int first_word, bool is_last) {
      T x[kWords];
#pragma unroll
      for (int w = first_word; w < kWords; ++w)
        x[w] = static_cast<const T*>(p.x)[first_column + words[w]];
      if (!is_last) words = *(pattern += kWarp);
      if (first_word == 1 && n == 0) wait_for_copies(), __syncwarp();
      A run = 0;  // summed apart, so that a long row keeps its digits
#pragma unroll
      for (int w = first_word; w < kWords; ++w) {
        if (w * kLanes < stop - e) run += widen(staged[e + w * kLanes]) * widen(x[w]);
      }
      sum = first_word == 1 ? run : sum + run;
      e += kWords * kLanes;
    };
    add_chunk(1, chunks == 1);
#pragma unroll 1
    for (int left = chunks - 1; left > 0; --left) add_chunk(0, left == 1);
    sum = sum_lanes(sum, kLanes);
    const unsigned row = (first + n) * (kWarp / kLanes * 1U) + lane_id() / kLanes;
    if (lane_id() % kLanes == 0 && row < p.matrix.rows) p.store<T>(row, sum);
  }
}

template <class T, class Word, int kLanes = kWarp>
auto kernel_for(int lanes) {
  if constexpr (kLanes > 1) {
    if (lanes < kLanes) return kernel_for<T, Word, kLanes / 2>(lanes);
  }
  return slices_kernel<T, Word, kLanes>;
}

}  // namespace

void multiply_slices(const CudaContext& context, const Product& p, const Slices& s) {
  dispatch_floats(p.dtype, [&]<class T>(T) {
    // Enough values in flight to keep memory busy, unless that would leave the GPU short of warps.
    const int wanted = 3072 / (s.largest * static_cast<int>(sizeof(T)));
    const int per_warp =
        greater(1, lesser(lesser(wanted, 8), s.count / (64 * context.chip.multiprocessors)));
    const auto room = static_cast<int>(ceil_div(per_warp * s.largest, 8) * 8 + 16);
    launch(context, s.wide ? kernel_for<T, uint32_t>(s.lanes) : kernel_for<T, uint16_t>(s.lanes),
           {ceil_div(s.count, per_warp * kWarps), kWarps * kWarp, kWarps * room * sizeof(T)}, p, s,
           per_warp, room);
  });
}

}  // namespace torch_ops::csr_spmv
