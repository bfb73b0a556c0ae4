// Products with a matrix whose rows are short and even, as those of meshes and stencils are.
//
// A slice is 32 / lanes adjacent rows, and a warp takes a few slices. It copies their values into
// shared memory, and then `lanes` lanes walk along each row. So the lanes of a load read the same
// entry of neighbouring rows, whose x lies together.
//
// Each lane's part of the structure is a list of words: where it starts among the slice's values,
// and then its columns, counted from the slice's lowest. Slices with the same lists share one copy,
// so a regular matrix moves little more than its values.
#include "common/async_copy.cuh"
#include "csr_spmv/cuda/slices.cuh"

namespace torch_ops {
namespace {

constexpr int kWarps = 4;

template <class T, class Word>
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
    for (int e = origin + lane_id() * kVector; e < end; e += kWarp * kVector)
      copy_async(staged + (e - origin), values + e);
  } else {
    for (int e = max(origin, 0) + lane_id(); e < end; e += kWarp) staged[e - origin] = values[e];
  }

  for (int n = 0; n < count; ++n) {
    const T* x = static_cast<const T*>(p.x) + __shfl_sync(kAllLanes, own.first_column, n);
    const auto* pattern = static_cast<const Chunk<Word>*>(s.patterns) +
                          int64_t{__shfl_sync(kAllLanes, own.pattern, n)} * kWarp + lane_id();
    const int chunks = __shfl_sync(kAllLanes, own.chunks, n);
    Chunk<Word> words = pattern[0];
    const T* mine =
        staged + (__shfl_sync(kAllLanes, own.first_entry, n) - origin) + words.at[0] - s.lanes;
    words.at[0] = kNoColumn<Word>;
    A sum = 0;
    for (int chunk = 1; chunk <= chunks; ++chunk) {
      T gathered[kWords];
#pragma unroll
      for (int w = 0; w < kWords; ++w)
        gathered[w] = words.at[w] != kNoColumn<Word> ? x[words.at[w]] : T{};
      const Chunk<Word> next = pattern[min(chunk, chunks - 1) * kWarp];
      if (n == 0 && chunk == 1) wait_for_copies(), __syncwarp();
#pragma unroll
      for (int w = 0; w < kWords; ++w, mine += s.lanes) {
        if (words.at[w] != kNoColumn<Word>) sum += widen(*mine) * widen(gathered[w]);
      }
      words = next;
    }
    for (int distance = 1; distance < s.lanes; distance *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    const int64_t row = (int64_t{first + n} * kWarp + lane_id()) >> __popc(s.lanes - 1);
    if ((lane_id() & (s.lanes - 1)) == 0 && row < p.matrix.rows) p.store<T>(row, sum);
  }
}

}  // namespace

void multiply_slices(const CudaContext& context, const Product& p, const Slices& s) {
  dispatch_floats(p.dtype, [&]<class T>(T) {
    // Enough values in flight to keep memory busy, unless that would leave the GPU short of warps.
    const int wanted = knob("SP_BYTES", 3072) / (s.largest * static_cast<int>(sizeof(T)));
    const int per_warp =
        greater(1, lesser(lesser(wanted, 8), s.count / (64 * context.multiprocessors)));
    const auto room = static_cast<int>(ceil_div(per_warp * s.largest, 8) * 8 + 16);
    launch(context, s.wide ? slices_kernel<T, uint32_t> : slices_kernel<T, uint16_t>,
           {ceil_div(s.count, per_warp * kWarps), kWarps * kWarp, kWarps * room * sizeof(T)}, p, s,
           per_warp, room);
  });
}

}  // namespace torch_ops
