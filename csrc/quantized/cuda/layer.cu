// The product of float rows with an 8- or 4-bit weight, which is read as it is stored and widened
// in registers.
//
// A block takes 128 outputs, 16 to a warp, and 16 to 256 rows of x, through a ring of stages in
// shared memory. The weight is the left operand, so a lane needs the scales of only two outputs.
// float32 comes as three bfloat16 parts, and its scales go on the sums, so that no operand is
// rounded.
#include "quantized/cuda/widening.cuh"

namespace torch_ops::quantized {
namespace {

using namespace layer;

constexpr int kHopperThreads = kThreads + 128;  // with a warpgroup for the loads

struct Params {
  CUtensorMap x_map, weight_map;  // on Hopper
  WeightProduct p;
  int slice, slices;
  float* partial;  // null, or [slices, rows, outputs]
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;

// One thread keeps the stages filled, by TMA.
template <class S>
struct Ring {
  static constexpr int kStages = S::stages(true);
  const Params& params;
  const Place& at;
  char* stages;
  Pipeline<kStages>& pipeline =
      *reinterpret_cast<Pipeline<kStages>*>(stages + kStages * S::kStageBytes + S::kTablesBytes);

  __device__ void load(int first, int last) const {
    for (int n = first; threadIdx.x == kThreads && n < last && at.begin + n * S::kDepth < at.end;
         ++n) {
      const int column = at.begin + n * S::kDepth;
      const uint32_t stage = shared_address(stages) + n % kStages * S::kStageBytes;
      uint64_t* filled = pipeline.acquire(n, S::kStageBytes);
      tma_load_tile(params.weight_map, column / (8 / S::kBits), at.output, stage + S::kWeightAt,
                    filled);
#pragma unroll
      for (int panel = 0; panel < S::kParts * S::kDepth / 64; ++panel) {
        const int part = panel / (S::kDepth / 64), own = column + panel % (S::kDepth / 64) * 64;
        tma_load_tile(params.x_map, 2 * own, part * params.p.rows + at.row,
                      stage + panel * S::kPanelBytes, filled);
      }
    }
    __syncwarp();
  }

  // Calls prepare() in the warps that multiply, and returns whether this is one. What they read
  // would arrive behind all stages that were started before it.
  template <class Prepare>
  __device__ bool start(const Prepare& prepare) const {
    constexpr int kEarly = 2;
    pipeline.start(kWarps);
    const bool multiplies = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) < kWarps;
    multiplies ? prepare() : load(0, kEarly);
    __syncthreads();
    if (multiplies) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    } else {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      load(kEarly, 1 << 30);
    }
    return multiplies;
  }

  // The last products of stage n - 1 may still be running.
  __device__ const char* next(unsigned n) const {
    __syncwarp();
    if (n >= 2 && lane_id() == 0) pipeline.release(n - 2);
    pipeline.wait_until_filled(n);
    return stages + n % kStages * S::kStageBytes;
  }
};

#else
constexpr bool kHasWgmma = false;

// All threads copy. Past the end of a row x is zero, and rows that do not exist are left out.
template <class S>
struct Ring {
  static constexpr int kStages = S::stages(false);
  const Params& params;
  const Place& at;
  char* stages;

  __device__ void load(unsigned n) const {
    const WeightProduct& p = params.p;
    const int column = at.begin + n * S::kDepth;
    char* stage = stages + n % kStages * S::kStageBytes;
    if (column >= at.end) return;
    const auto copy = [&]<int kBits, int kRows, int kBytes>(const void* data, int64_t first_row,
                                                            int64_t rows, int first, char* tile) {
      const int byte = threadIdx.x % (kBytes / 16) * 16, own = first + byte * 8 / kBits;
      const int64_t pitch = p.length * kBits / 8;
      const char* from = static_cast<const char*>(data) + first_row * pitch +
                         (own < at.end ? own * int64_t{kBits} / 8 : 0);
#pragma unroll
      for (int down = 0; down < kRows; down += kThreads * 16 / kBytes) {
        const int row = down + threadIdx.x / (kBytes / 16);
        if (row < kRows && row < rows)
          copy_async(tile + in_tile<kBytes>(row, byte), from + row * pitch, own < at.end);
      }
    };
    copy.template operator()<S::kBits, kLayerOutputs, S::kRowBytes>(
        p.weight.data, at.output, p.weight.rows - at.output, column, stage + S::kWeightAt);
#pragma unroll
    for (int panel = 0; panel < S::kParts * S::kDepth / 64; ++panel) {
      copy.template operator()<16, S::kWidth, kLineBytes>(
          p.x, panel / (S::kDepth / 64) * p.rows + at.row, p.rows - at.row,
          column + panel % (S::kDepth / 64) * 64, stage + panel * S::kPanelBytes);
    }
  }

  template <class Prepare>
  __device__ bool start(const Prepare& prepare) const {
#pragma unroll 1
    for (int n = 0; n < kStages - 1; ++n) load(n), wait_for_earlier_copies<kStages>();
    prepare();
    return true;
  }

  __device__ const char* next(unsigned n) const {
    wait_for_all_copies_but<kStages - 2>();
    __syncthreads();
    load(n + kStages - 1), wait_for_earlier_copies<kStages>();
    return stages + n % kStages * S::kStageBytes;
  }
};
#endif

// In a warp, sums[4 j + 2 i + c] is output 2 (lane / 4) + i of row 8 j + 2 (lane % 4) + c.
template <class S>
using Sums = float[S::kWidth / 2];

// Adds kSteps x 16 columns, from column `first` of a stage on. With wgmma that is still running.
template <class S, int kSteps>
__device__ void multiply(Sums<S>& sums, const Fragment (&a)[kSteps], uint32_t stage, int first) {
  using Operand = typename S::Operand;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  wgmma_fence();
#endif
#pragma unroll
  for (int n = 0; n < S::kParts * kSteps; ++n) {
    const int column = first + n % kSteps * 16;
    const int offset = n / kSteps * S::kPartBytes + column / 64 * S::kPanelBytes + column % 64 * 2;
    const bool adds = !S::kIsExact || n > 0;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    wgmma<Operand>(sums, a[n % kSteps], wgmma_descriptor(stage) + offset / 16, adds);
#else
    if (!adds) memset(sums, 0, sizeof(sums));
#pragma unroll
    for (int row = 0; row < S::kWidth; row += 16)
      mma_with_panel<Operand>(sums + row / 2, a[n % kSteps], load_from_panel(stage + offset, row));
#endif
  }
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  wgmma_commit();
  S::kIsExact ? wgmma_wait_all(sums) : wgmma_wait<1>();
#endif
}

// One batch of the weight is widened while the tensor cores have the one before.
template <class S>
__device__ void add_stage(Sums<S>& totals, const char* stage, const Scales<S>& scales, int column) {
  constexpr int kBatch = S::kIsExact ? kChunk : S::kDepth / 2;
#pragma unroll
  for (int first = 0; first < S::kDepth; first += kBatch) {
    Fragment a[kBatch / 16];
    typename S::Factors factors;
#pragma unroll
    for (int k = 0; k < kBatch; k += kChunk) {
      factors = scales.at(column + first + k);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Pack<uint32_t, 4> words[S::kBits / 4];
#pragma unroll
        for (int v = 0; v < S::kBits / 4; ++v)
          words[v] = *reinterpret_cast<const Pack<uint32_t, 4>*>(
              stage + S::kWeightAt +
              in_tile<S::kRowBytes>(own_output() + i, (first + k) * S::kBits / 8 + 16 * v));
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          const int word = n * S::kBits / 4;
          a[k / 16 + n / 2].at[n % 2 * 2 + i] =
              Widening<S>::pair(words[word / 4].at + word % 4, factors.at[i]);
        }
      }
    }
    if constexpr (S::kIsExact) {
      Sums<S> sums;
      multiply<S>(sums, a, shared_address(stage), first);
#pragma unroll
      for (int n = 0; n < S::kWidth / 2; ++n)
        totals[n] += sums[n] * __uint_as_float(factors.at[2 + n / 2 % 2]);
    } else {
      multiply<S>(totals, a, shared_address(stage), first);
    }
  }
}

template <class T, class S>
__device__ void store(const WeightProduct& p, const Place& at, const Sums<S>& sums,
                      const Scales<S>& scales, T* out, const float (&biases)[2]) {
  const int64_t outputs = p.weight.rows, output = at.output + own_output();
  const int first = lane_id() % 4 * 2,
            rows = output < outputs ? static_cast<int>(p.rows) - at.row - first : 0;
  out += (at.row + first) * outputs + output;
#pragma unroll
  for (int n = 0; n < S::kWidth / 4; ++n) {
    const int row = n / 2 * 8 + n % 2;
    const auto value = [&](int i) {
      return T(sums[n / 2 * 4 + 2 * i + n % 2] * scales.factor(i) + biases[i]);
    };
    const Pack<T, 2> two{value(0), value(1)};
    T* to = out + row * outputs;
    if (row < rows && outputs % 2 == 0) *reinterpret_cast<Pack<T, 2>*>(to) = two;
    if (row < rows && outputs % 2 != 0) to[0] = two.at[0];
    if (row < rows && outputs % 2 != 0 && output + 1 < outputs) to[1] = two.at[1];
  }
}

template <class S>
__device__ void multiply_block(const Params& params) {
  extern __shared__ __align__(1024) char shared[];
  const WeightProduct& p = params.p;
  const auto across = static_cast<unsigned>(ceil_div(p.weight.rows, kLayerOutputs));
  const int rest = blockIdx.x / across, own = rest % params.slices;
  const Place at{static_cast<int>(blockIdx.x % across) * kLayerOutputs,
                 rest / params.slices * S::kWidth, own, own * params.slice,
                 min((own + 1) * params.slice, static_cast<int>(p.length))};
  start_dependents();

  const Ring<S> ring{params, at, shared};
  auto* tables = reinterpret_cast<typename S::Table*>(shared + ring.kStages * S::kStageBytes);
  Scales<S> scales(p, at, tables[threadIdx.x / kWarp % kWarps]);
  float biases[2] = {};
  const auto prepare = [&] {
    scales.start(at.begin);
    for (int i = 0; i < 2 && at.slice == 0; ++i)
      biases[i] = p.bias_at(lesser<int64_t>(at.output + own_output() + i, p.weight.rows - 1));
  };
  if (!ring.start(prepare)) return;

  Sums<S> sums = {};
  const int window = kWarp << min(p.group_shift, 25);  // the columns of a table of scales
  unsigned n = 0;
#pragma unroll 1
  for (int column = at.begin; column < at.end;) {
    if (n > 0) scales.fill(column);
#pragma unroll 1
    for (const int end = min(at.end, column + window); column < end; column += S::kDepth)
      add_stage<S>(sums, ring.next(n++), scales, column);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    wgmma_wait_all(sums);
#endif
  }
  if (params.partial == nullptr)
    return store(p, at, sums, scales, static_cast<typename S::Value*>(p.out), biases);
  store(p, at, sums, scales, params.partial + at.slice * p.rows * p.weight.rows, biases);
}

template <class S>
__global__ void __launch_bounds__(kHasWgmma ? kHopperThreads : kThreads, 1)
    layer_kernel(const __grid_constant__ Params params) {
#if __CUDA_ARCH__ >= 800
  if constexpr (S::kWidth <= widest_block(S::kIsExact, kHasWgmma)) multiply_block<S>(params);
#endif
}

template <class T>
__global__ void add_slices_kernel(const float* partial, int slices, int64_t count, T* out) {
  wait_for_predecessor();
  const int64_t n = global_thread_id();
  if (n >= count) return;
  float sum = 0;
#pragma unroll 4
  for (int slice = 0; slice < slices; ++slice) sum += __ldcg(partial + slice * count + n);
  out[n] = T(sum);
}

// [3, rows, length], the smallest part first. Each is cut off, so that none can overflow.
const void* in_three_parts(const CudaContext& context, const WeightProduct& p) {
  using Four = Pack<uint16_t, 4>;
  const int64_t count = p.rows * p.length / 4;
  Four* parts = context.scratch<Four>(3 * count);
  for_each(context, count, [=, x = static_cast<const Pack<float, 4>*>(p.x)] __device__(int64_t n) {
    Pack<float, 4> rest = x[n];
    for (int part = 2; part >= 0; --part) {
      Four cut;
      for (int i = 0; i < 4; ++i) {
        cut.at[i] = __float_as_uint(rest.at[i]) >> 16;
        rest.at[i] =
            isinf(rest.at[i]) ? 0 : rest.at[i] - __uint_as_float(uint32_t{cut.at[i]} << 16);
      }
      parts[part * count + n] = cut;
    }
  });
  return parts;
}

template <class T, int kBits, int kWidth = 16>
void run(const CudaContext& context, const WeightProduct& p, const LayerPlan& plan) {
  using S = Shape<T, kBits, kWidth>;
  if constexpr (kWidth < widest_block(S::kIsExact, true)) {
    if (plan.width > kWidth) return run<T, kBits, 2 * kWidth>(context, p, plan);
  }
  const int64_t slices = ceil_div(p.length, plan.slice), count = p.rows * p.weight.rows;
  Params params{{},
                {},
                p,
                static_cast<int>(plan.slice),
                static_cast<int>(slices),
                slices > 1 ? context.scratch<float>(slices * count) : nullptr};
  const bool is_hopper = context.chip.has_wgmma;
  if (is_hopper) {
    const int64_t bytes = p.length * kBits / 8;
    params.x_map = tensor_map(p.x, S::kParts * p.rows, 2 * p.length, 2 * p.length, kWidth);
    params.weight_map =
        tensor_map(p.weight.data, p.weight.rows, bytes, bytes, kLayerOutputs, S::kRowBytes);
  }
  constexpr size_t kRingBytes = 128;
  const Grid grid{
      ceil_div(p.weight.rows, kLayerOutputs) * slices * ceil_div(p.rows, kWidth),
      is_hopper ? kHopperThreads : kThreads,
      S::stages(is_hopper) * S::kStageBytes + S::kTablesBytes + (is_hopper ? kRingBytes : 0)};
  launch(context, layer_kernel<S>, grid, params);
  if (slices > 1)
    launch_dependent(context, add_slices_kernel<T>, {ceil_div(count, 256), 256}, params.partial,
                     slices, count, static_cast<T*>(p.out));
}

}  // namespace

void weight_product(const CudaContext& context, const WeightProduct& product,
                    const LayerPlan& plan) {
  WeightProduct p = product;
  if (p.dtype == DType::Float) p.x = in_three_parts(context, p);
  dispatch<Half, BFloat16, float>(
      p.dtype, [&]<class T>(T) { (p.weight.bits == 4 ? run<T, 4> : run<T, 8>)(context, p, plan); });
}

}  // namespace torch_ops::quantized
