// float32 patches, summed in registers. A warp takes one row at a time, and its lanes are channels.
//
// An edge adds to the eight cells from its lowest one on. Registers have no run-time index, so the
// warp sorts a batch of edges by that cell and then runs one short loop for each cell, in which the
// eight sums are fixed registers. It holds two planes of z; once the edges between them are done,
// it stores the lower one. The features arrive in shared memory while the edges are mapped.

#include "common/cuda/cp_async.cuh"
#include "continuous_conv/cuda/launchers.h"
#include "continuous_conv/cuda/plane_writer.cuh"
#include "continuous_conv/cuda/row_feed.cuh"

namespace torch_ops::continuous_conv {
namespace {

constexpr int kKeyShift = 16;

template <int kPerLane>
struct Staged {
  Pack<float, 4> features[kBatch][kPerLane * kWarp / 4];  // in the list's order
  Pack<float, 4> weights[2][kBatch];                      // by plane, in sorted order
  uint32_t tags[kBatch + 4];  // sorted: the key, then the offset of the features
  int32_t rows[kWarp];
};

// Loads by a shared_address, which keeps the compiler from working the address out anew.
template <int kCount>
__device__ Pack<float, kCount> load_shared(uint32_t address) {
  Pack<float, kCount> v;
  if constexpr (kCount == 1) {
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(v.at[0]) : "r"(address) : "memory");
  } else if constexpr (kCount == 2) {
    asm volatile("ld.shared.v2.f32 {%0,%1}, [%2];"
                 : "=f"(v.at[0]), "=f"(v.at[1])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
                 : "=f"(v.at[0]), "=f"(v.at[1]), "=f"(v.at[2]), "=f"(v.at[3])
                 : "r"(address)
                 : "memory");
  }
  return v;
}

// How many edges of the batch come before each of a lane's two, by key and then by place.
__device__ int2 ranks_of(const int (&keys)[2], int bits) {
  const unsigned earlier = (1U << lane_id()) - 1;
  unsigned before[2][2] = {{earlier, 0}, {kAllLanes, earlier}};
  for (int bit = 0; bit < bits; ++bit) {
    const bool set[2] = {(keys[0] >> bit & 1) != 0, (keys[1] >> bit & 1) != 0};
#pragma unroll
    for (int other = 0; other < 2; ++other) {
      const unsigned clear = __ballot_sync(kAllLanes, !set[other]);
#pragma unroll
      for (int own = 0; own < 2; ++own)
        before[own][other] = set[own] ? before[own][other] | clear : before[own][other] & clear;
    }
  }
  return {__popc(before[0][0]) + __popc(before[0][1]), __popc(before[1][0]) + __popc(before[1][1])};
}

// A plane has at most kWide x kHigh cells. With kHigh = 1 the filter has one cell along z, and its
// lines along x take the place of the planes.
template <int kWide, int kHigh, int kPerLane>
struct Builder {
  using Lane = Pack<float, kPerLane>;
  using Plane = Lane[kHigh][kWide];
  static constexpr int kChannels = kPerLane * kWarp;
  static constexpr int kKeys = (kWide - 1) * greater(kHigh - 1, 1);  // for each pair of planes

  const PatchParams& p;
  Staged<kPerLane>& staged;
  PlaneWriter<kWide, kHigh, kPerLane>& writer;

  __device__ int width() const { return static_cast<int>(p.layout.width); }

  __device__ int wide() const { return p.geometry.size[0]; }
  __device__ int high() const { return kHigh == 1 ? 1 : p.geometry.size[1]; }
  __device__ int planes() const { return p.geometry.size[kHigh == 1 ? 1 : 2]; }
  __device__ int plane_pairs() const { return max(planes() - 1, 1); }

  // A bad edge gets the first point's features, which meet a NaN weight.
  __device__ void fetch(const int32_t (&columns)[2], int count, int first_channel) const {
    constexpr int kLanes = kChannels / 4;  // for one edge
    const int channel = first_channel + lane_id() % kLanes * 4;
    const int wanted = channel < width() ? count - lane_id() / kLanes : 0;
    const uint32_t to = shared_address(staged.features) + lane_id() * sizeof(uint4);
    const uint32_t starts[2] = {max(columns[0], 0) * (width() / 4U),
                                max(columns[1], 0) * (width() / 4U)};
    const uint4* from = static_cast<const uint4*>(p.features.data);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int first = 0; first < kWarp; first += kWarp / kLanes) {
        const int e = half * kWarp + first;
        if (first % 8 == 0 && e >= count) return;
        const uint32_t start = __shfl_sync(kAllLanes, starts[half], first + lane_id() / kLanes);
        copy_async_if(e < wanted, to + e * sizeof(staged.features[0]),
                      from + (start + channel / 4U));
      }
    }
  }

  __device__ void sort(const Batch& batch) const {
    const Geometry& g = p.geometry;
    const int last_key = plane_pairs() * kKeys;
    int keys[2] = {last_key, last_key};
    Pack<float, 4> weights[2][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half * kWarp + lane_id() >= batch.count) continue;
      const Sample<float> sample =
          sample_of(g, edge_of(g, batch.row, batch.centre, batch.edges[half]));
      const Span x(sample.t.x, wide()), y(sample.t[kHigh == 1 ? 2 : 1], high()),
          z(sample.t[kHigh == 1 ? 1 : 2], planes());
      keys[half] = z.first * kKeys + y.first * (kWide - 1) + x.first;
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        weights[half][c / 4].at[c % 4] =
            sample.weight * z.weight[c / 4] * y.weight[c / 2 % 2] * x.weight[c % 2];
      }
    }
    const int2 ranks = ranks_of(keys, 32 - __clz(last_key));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int rank = half == 0 ? ranks.x : ranks.y;
      staged.tags[rank] =
          keys[half] << kKeyShift | (half * kWarp + lane_id()) * sizeof(staged.features[0]);
      if (keys[half] == last_key) continue;
      staged.weights[0][rank] = weights[half][0];
      staged.weights[1][rank] = weights[half][1];
    }
  }

  // Holds an edge, and the tag of the next. Its loads overlap the branch to the edge's loop.
  struct Cursor {
    uint32_t features_at, weights_at, tag_at;
    uint32_t tag, next_tag;
    Lane value;
    Pack<float, 4> weights[2];

    __device__ explicit Cursor(const Staged<kPerLane>& staged)
        : features_at(shared_address(staged.features) + lane_id() * sizeof(Lane)),
          weights_at(shared_address(staged.weights)),
          tag_at(shared_address(staged.tags)),
          next_tag(staged.tags[0]) {
      advance();
    }

    __device__ void advance() {
      tag = next_tag;
      weights[0] = load_shared<4>(weights_at);
      value = load_shared<kPerLane>(features_at + tag % (1 << kKeyShift));
      weights[1] = load_shared<4>(weights_at + kBatch * sizeof(weights[0]));
      weights_at += sizeof(weights[0]);
      tag_at += sizeof(tag);
      next_tag = __float_as_uint(load_shared<1>(tag_at).at[0]);
    }
  };

  // Adds the edges between planes z and z + 1.
  __device__ void add_edges(int z, Cursor& edge, Plane& lower, Plane& upper) const {
#pragma unroll
    for (int key = 0; key < kKeys; ++key) {
      const uint32_t end = (z * kKeys + key + 1) << kKeyShift;
      // The vote tells the compiler that the lanes stay together.
#pragma unroll 1
      for (; __any_sync(kAllLanes, edge.tag < end); edge.advance()) {
#pragma unroll
        for (int c = 0; c < 8; ++c) {
          if (c / 2 % 2 >= kHigh) continue;
          Lane& cell =
              (c < 4 ? lower : upper)[key / (kWide - 1) + c / 2 % 2][key % (kWide - 1) + c % 2];
#pragma unroll
          for (int l = 0; l < kPerLane; ++l)
            cell.at[l] += edge.weights[c / 4].at[c % 4] * edge.value.at[l];
        }
      }
    }
  }

  // Writes a plane, and moves on to the next.
  __device__ void write(const Plane& plane, PlaneTarget& target) const {
    writer.write(plane, target);
    target.data += high() * wide() * width();
  }

  // Sums the batch for one tile of channels, and writes all planes but the last two, which it
  // leaves in order.
  __device__ void sum(Plane& even, Plane& odd, PlaneTarget& target) const {
    Cursor edge(staged);
    for (int z = 0;; z += 2) {
      add_edges(z, edge, even, odd);
      if (z + 1 == plane_pairs()) return;
      write(even, target);
      memset(even, 0, sizeof(Plane));
      add_edges(z + 1, edge, odd, even);
      if (z + 2 == plane_pairs()) return exchange(even, odd);
      write(odd, target);
      memset(odd, 0, sizeof(Plane));
    }
  }

  __device__ static void exchange(Plane& a, Plane& b) {
#pragma unroll
    for (int cell = 0; cell < kHigh * kWide; ++cell) {
      const Lane kept = a[cell / kWide][cell % kWide];
      a[cell / kWide][cell % kWide] = b[cell / kWide][cell % kWide];
      b[cell / kWide][cell % kWide] = kept;
    }
  }
};

// A multiprocessor has one block, with as many warps as its registers and shared memory allow.
constexpr int most_warps(int sums) {
  return sums <= 16 ? 16 : sums <= 36 ? 12 : 8;
}

template <int kWide, int kHigh, int kPerLane>
__global__ void __launch_bounds__(most_warps(kWide * kHigh * kPerLane) * kWarp, 1)
    sorted_patches_kernel(const __grid_constant__ PatchParams p) {
  extern __shared__ uint4 shared[];
  const int block_warps = blockDim.x / kWarp;
  auto* staged = reinterpret_cast<Staged<kPerLane>*>(shared);
  auto* writers = reinterpret_cast<PlaneWriter<kWide, kHigh, kPerLane>*>(staged + block_warps);
  const int warp_id = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const Builder<kWide, kHigh, kPerLane> builder{p, staged[warp_id], writers[warp_id]};

  const int64_t warps = int64_t{gridDim.x} * block_warps;
  const int64_t warp = int64_t{blockIdx.x} * block_warps + warp_id;

  if (lane_id() < 2) builder.staged.tags[kBatch + lane_id()] = ~0U << kKeyShift;

  const bool has_row = warp + lane_id() * warps < p.chunk.size;
  const int32_t own_i = has_row ? p.chunk[warp + lane_id() * warps] : 0;
  Row own = has_row ? p.geometry.short_row(own_i) : Row{0, 0, true};
  if (!own.valid) --own.end;  // its count of -1 marks it, since no register is free for a flag

  start_dependents();
  RowFeed feed(p.geometry, own_i, own, builder.staged.rows);
  Batch next = feed.next();

  // Each round sums one batch for one tile of channels; the first has none. The next round's fetch
  // and sort go between the last writes, where the warp would otherwise wait.
  int turn = -1, count = 0, channel = builder.width();
  int32_t columns[2] = {};
  bool adds = false, is_tiny = false;
  do {
    typename Builder<kWide, kHigh, kPerLane>::Plane sums[2] = {};
    const bool has_batch = turn >= 0;
    PlaneTarget target{static_cast<float*>(p.patches) +
                           (warp + turn * warps) * p.geometry.cells() * p.layout.width + channel,
                       builder.wide(),
                       builder.high(),
                       builder.width(),
                       min(builder.width() - channel, builder.kChannels),
                       adds,
                       adds || count == kBatch,
                       is_tiny};
    if (has_batch) {
      if (count < 0) sums[0][0][0].at[0] = poison<float>();
      if (adds) builder.writer.flush();
      wait_for_copies();
      __syncwarp();
      builder.sum(sums[0], sums[1], target);
      __syncwarp();
    }
    channel += builder.kChannels;
    if (channel >= builder.width()) {
      adds = next.turn == turn;
      turn = next.turn, count = warp + turn * warps < p.chunk.size ? next.count : 0, channel = 0;
      for (int half = 0; half < 2; ++half) columns[half] = next.edges[half].column;
    }
    builder.fetch(columns, count, channel);
    if (has_batch) builder.write(sums[0], target);
    if (channel == 0) {
      builder.sort(next);
      next = feed.next();
    }
    if (has_batch && builder.planes() > 1) builder.write(sums[1], target);
    is_tiny = target.is_tiny;
    if (!has_batch) wait_for_predecessor();
  } while (warp + turn * warps < p.chunk.size);
  builder.writer.flush();
}

template <int kWide, int kHigh, int kPerLane = kWide * kHigh <= 25 ? 2 : 1>
void run(const CudaContext& context, const PatchParams& p) {
  if (kPerLane > 1 && p.layout.width <= kWarp) return run<kWide, kHigh, 1>(context, p);
  const auto kernel = sorted_patches_kernel<kWide, kHigh, kPerLane>;
  const int bytes = sizeof(Staged<kPerLane>) +
                    PlaneWriter<kWide, kHigh, kPerLane>::bytes(context.chip.architecture);
  const int64_t warps =
      lesser<int64_t>(min(most_warps(kWide * kHigh * kPerLane), context.chip.shared_bytes / bytes),
                      ceil_div(p.chunk.size, context.chip.multiprocessors));
  const int64_t waves = ceil_div(p.chunk.size, context.chip.multiprocessors * warps * kWarp);
  const Grid grid{waves * context.chip.multiprocessors, static_cast<int>(warps * kWarp),
                  static_cast<size_t>(warps * bytes)};
  p.starts_early ? launch_dependent(context, kernel, grid, p) : launch(context, kernel, grid, p);
}

bool is_flat(const Geometry& g) {
  return g.size[2] == 1 && g.size[0] <= kSortedLine;
}

}  // namespace

void build_sorted_patches(const CudaContext& context, const PatchParams& p) {
  if (is_flat(p.geometry)) return run<kSortedLine, 1>(context, p);
  const int side = max(p.geometry.size[0], p.geometry.size[1]);
  if (side <= 3) return run<3, 3>(context, p);
  if (side == 4) return run<4, 4>(context, p);
  side == 5 ? run<5, 5>(context, p) : run<kSortedSide, kSortedSide>(context, p);
}

}  // namespace torch_ops::continuous_conv
