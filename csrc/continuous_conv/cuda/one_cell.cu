// A sweep in which each edge meets one cell, with no patches: the features go from memory straight
// into the operands of mma.sync.
//
// A block takes a tile of rows and 64 outputs, and each warp 32 of the rows. The filter passes
// through shared memory in stages: a slice of the channels of one cell, if any row of the tile uses
// that. In a step, each row gives its next edge in the cell, or zeros. The weights meet the step's
// sums, in float32, so nothing is rounded to 16 bits and nothing can overflow early. mma's rows are
// outputs, and its columns our rows.

#include "common/cuda/tf32.cuh"
#include "continuous_conv/cuda/cell_lists.cuh"

namespace torch_ops::continuous_conv {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kOutputs = 64;
constexpr int kDepth = 4;  // products of a step, for each block of outputs and rows

// A lane's channels are 16 bytes of each 64. float32 has half as many bytes in a slice, and so its
// first two products are the rests of the other two.
template <class T>
constexpr int kPacked = 16 / sizeof(T);
template <class T>
constexpr int kSlice = kIsHalf<T> ? 64 : 16;

struct Stage {
  Fragment fragments[kOutputs / 16][kDepth][kWarp];
};

// Of block j, mma's row `group + 8 side`. A lane so holds runs of four outputs.
__device__ int output_of(int j, int group, int side) {
  return j / 2 * 32 + group * 4 + j % 2 * 2 + side;
}

struct Params {
  Geometry geometry;
  const int32_t* order;
  CellChains::Shape chains;
  const void* features;
  int row_bytes, slices, outputs;
  const Stage* filters;  // [output tiles, cells, slices]
  const float* scales;   // of each stage, for float32: see kLift
  void* out;             // null if only the lists are wanted
  CellLists lists;       // its records are null if they are not
};

struct Shared {
  union {
    Stage stages[2];
    uint32_t places[kWarps][kOneCellCells];  // in the lists
  };
  unsigned used[kWarps][kOneCellCells / kWarp];  // a bit for each cell
  uint8_t cells[kOneCellCells + 16];             // those that any warp uses, in order
};

// Returns the next batch's record.
__device__ uint32_t write_lists(const CellLists& lists, const CellChains& chains, Shared& shared,
                                int warp, int32_t row, uint32_t record, bool has_more) {
  for (int cell = 0; cell < lists.cells; ++cell) {
    int count = 0;
    chains.walk(cell, [&](unsigned lanes, int /*edge*/) { count += __popc(lanes); });
    if (lane_id() == 0) shared.places[warp][cell] = count;
  }
  __syncthreads();
  if (warp == 0) {
    const auto count_of = [&](int cell) {
      uint32_t count = 0;
      for (int w = 0; w < kWarps && cell < lists.cells; ++w) count += shared.places[w][cell];
      return count;
    };
    uint32_t total = 0, place = 0;
    for (int cell = lane_id(); cell < lists.cells; cell += kWarp) total += count_of(cell);
    total = sum_lanes(total, kWarp);
    uint32_t* splits = lists.record(record);
    if (lane_id() == 0) {
      splits[0] = place = atomicAdd(&lists.cursors->edges, total);
      const uint32_t later = has_more ? atomicAdd(&lists.cursors->later_records, 1) : 0;
      const bool goes_on = has_more && later < lists.room.later_records;
      splits[lists.cells + 1] = goes_on ? record = lists.tiles + later : 0;
      if (goes_on != has_more || uint64_t{place} + total > lists.room.edges)
        lists.cursors->has_overflowed = 1;
    }
    place = __shfl_sync(kAllLanes, place, 0), record = __shfl_sync(kAllLanes, record, 0);
    for (int cell = lane_id(); cell - lane_id() < lists.cells; cell += kWarp) {
      const uint32_t count = count_of(cell), end = place + scan_lanes(count, lane_id());
      if (cell < lists.cells) {
        splits[cell + 1] = place = end;
        for (int w = kWarps - 1; w >= 0; --w)
          shared.places[w][cell] = place -= shared.places[w][cell];
      }
      place = __shfl_sync(kAllLanes, end, kWarp - 1);
    }
  }
  __syncthreads();
  for (int cell = 0; cell < lists.cells; ++cell) {
    uint32_t place = shared.places[warp][cell];
    chains.walk(cell, [&](unsigned lanes, int edge) {
      if (const uint32_t to = place + rank_among(lanes); edge != 0 && to < lists.room.edges) {
        lists.pairs[to] = {row, chains.column(edge)};
        if (lists.weights != nullptr) lists.weights[to] = chains.weight(edge);
      }
      place += __popc(lanes);
    });
  }
  __syncthreads();
  return record;
}

// If kSmall, there are at most 32 outputs, and half a slice of 16-bit channels.
template <bool kSmall>
struct Sums {
  static constexpr int kBlocks = kOutputs / (kSmall ? 32 : 16);

  float at[kBlocks][4][4] = {};  // by blocks of 16 outputs and of 8 rows
};

// Or zeros. In C++ the compiler would repeat the address's arithmetic under each predicate.
__device__ uint4 load_if(bool wanted, const void* from) {
  uint4 four{};
  asm("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4]; }"
      : "+r"(four.x), "+r"(four.y), "+r"(four.z), "+r"(four.w)
      : "l"(__cvta_generic_to_global(from)), "r"(int{wanted}));
  return four;
}

// One edge of each of the warp's rows.
template <class T, bool kSmall>
struct Step {
  static constexpr int kUsed = kIsHalf<T> && kSmall ? kDepth / 2 : kDepth;
  static constexpr int kParts = kIsHalf<T> ? kUsed / 2 : 1;

  uint32_t values[4][kDepth][2];
  float weight;  // of this lane's row

  // Channels past the end repeat the last, and meet zeros in the filter.
  __device__ __forceinline__ void fetch(const Params& p, const CellChains& chains, int edge,
                                        int slice) {
    const int32_t own = chains.column(edge);
    const char* from[kParts];
    for (int part = 0; part < kParts; ++part)
      from[part] = static_cast<const char*>(p.features) +
                   min(64U * (slice * kParts + part) + lane_id() % 4 * 16, p.row_bytes - 16U);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int32_t column = __shfl_sync(kAllLanes, own, 8 * n + lane_id() / 4);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const uint4 four = load_if(column >= 0, from[part] + int64_t{column} * p.row_bytes);
        memcpy(values[n][kIsHalf<T> ? 2 * part : 2], &four, sizeof(four));
      }
    }
  }

  __device__ __forceinline__ void split() {
    uint32_t bits[4];
    bool has_tiny = false;
    for (int n = 0; n < 4; ++n) {
      bits[n] = values[n][2][0] | values[n][2][1] | values[n][3][0] | values[n][3][1];
      has_tiny |= is_tiny(bits[n]);
    }
    if (__any_sync(kAllLanes, has_tiny)) {
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const unsigned sizable = __ballot_sync(kAllLanes, is_sizable(bits[n]));
        const auto lifts = [&](int row) { return (sizable >> 4 * row & 15) == 0; };
        if (lane_id() / 8 == n && lifts(lane_id() % 8)) weight /= kLift;
        for (int v = 0; v < 4 && lifts(lane_id() / 4); ++v)
          values[n][2 + v / 2][v % 2] =
              __float_as_uint(__uint_as_float(values[n][2 + v / 2][v % 2]) * kLift);
      }
    }
#pragma unroll
    for (int at = 0; at < 16; ++at)
      values[at / 4][at / 2 % 2][at % 2] =
          right_rest(__uint_as_float(values[at / 4][2 + at / 2 % 2][at % 2]));
  }

  // Adds the products with block j of the outputs.
  __device__ __forceinline__ void multiply(const Stage& stage, int j, int k,
                                           float (&sums)[4][4]) const {
    const Fragment filter = stage.fragments[j][k][lane_id()];
#pragma unroll
    for (int n = 0; n < 4; ++n)
      !kIsHalf<T>&& k < 2 ? mma<BFloat16>(sums[n], filter, values[n][k])
                          : mma<T>(sums[n], filter, values[n][k]);
  }

  __device__ __forceinline__ void add(const Stage& stage, Sums<kSmall>& sums) const {
#pragma unroll
    for (int at = 0; at < kUsed * sums.kBlocks; ++at)
      multiply(stage, at % sums.kBlocks, at / sums.kBlocks, sums.at[at % sums.kBlocks]);
  }

  // Tensor cores truncate as they sum, so float32 comes this way even without weights.
  __device__ __forceinline__ void add_weighted(const Stage& stage, Sums<kSmall>& sums) {
    if constexpr (!kIsHalf<T>) split();
    float weights[4][2];
    for (int at = 0; at < 8; ++at)
      weights[at / 2][at % 2] =
          __shfl_sync(kAllLanes, weight, at / 2 * 8 + lane_id() % 4 * 2 + at % 2);
#pragma unroll
    for (int j = 0; j < sums.kBlocks; ++j) {
      float products[4][4] = {};
#pragma unroll
      for (int k = 0; k < kUsed; ++k) multiply(stage, j, k, products);
#pragma unroll
      for (int at = 0; at < 16; ++at)
        sums.at[j][at / 4][at % 4] += weights[at / 4][at % 2] * products[at / 4][at % 4];
    }
  }
};

// Lists the cells that any row of the block uses, and returns their number.
__device__ int find_used_cells(const Params& p, const CellChains& chains, Shared& shared,
                               int warp) {
  const int words = (p.chains.cells + kWarp - 1) / kWarp;
  for (int word = 0; word < words; ++word) {
    unsigned used = 0;
    for (int cell = min(p.chains.cells - word * kWarp, kWarp) - 1; cell >= 0; --cell)
      used = 2 * used + (chains.first(word * kWarp + cell) != 0 ? 1 : 0);
    used = cg::reduce(this_warp(), used, cg::bit_or<unsigned>());
    if (lane_id() == 0) shared.used[warp][word] = used;
  }
  __syncthreads();
  int count = 0;
  for (int word = 0; word < words; ++word) {
    const unsigned used = cg::reduce(
        this_warp(), lane_id() < kWarps ? shared.used[lane_id()][word] : 0, cg::bit_or<unsigned>());
    if (warp == 0 && holds_this_lane(used))
      shared.cells[count + rank_among(used)] = word * kWarp + lane_id();
    count += __popc(used);
  }
  if (threadIdx.x == 0) shared.cells[count] = 0;
  __syncthreads();
  return count;
}

template <class T, bool kSmall, bool kWeighted>
__device__ __forceinline__ void apply_filter(const Params& p, const CellChains& chains,
                                             Shared& shared, int used, int tile,
                                             Sums<kSmall>& sums) {
  const int first_stage = tile * p.chains.cells * p.slices;
  const Fragment* filters = &p.filters[first_stage].fragments[0][0][0] + threadIdx.x;
  const auto load = [&](int stage, Stage& to) {

#pragma unroll
    for (int at = 0; at < sums.kBlocks * kDepth * kWarp; at += kThreads)
      copy_async(&to.fragments[0][0][0] + threadIdx.x + at,
                 filters + stage * int64_t{sizeof(Stage) / 16} + at);
  };

  int cell = shared.cells[0], edge = chains.first(cell);
  load(cell * p.slices, shared.stages[0]);
  for (int n = 0, slice = 0, side = 0; n < used;) {
    // The first features are on their way while the block waits for the stage.
    Step<T, kSmall> step;
    step.fetch(p, chains, edge, slice);
    const float scale = kIsHalf<T> ? 1 : p.scales[first_stage + cell * p.slices + slice];
    const int next_slice = slice + 1 < p.slices ? slice + 1 : 0;
    n += next_slice == 0 ? 1 : 0;
    cell = shared.cells[n];
    const int next_edge = chains.first(cell);
    wait_for_copies();
    __syncthreads();
    load(cell * p.slices + next_slice, shared.stages[side ^ 1]);
    for (bool goes_on = __any_sync(kAllLanes, edge != 0); goes_on;) {
      if constexpr (kWeighted)
        step.weight = scale * (p.chains.has_weights ? chains.weight(edge) : 1);
      edge = chains.next(edge);
      kWeighted ? step.add_weighted(shared.stages[side], sums)
                : step.add(shared.stages[side], sums);
      goes_on = __any_sync(kAllLanes, edge != 0);
      if (goes_on) step.fetch(p, chains, edge, slice);
    }
    slice = next_slice, side ^= 1, edge = next_edge;
  }
  wait_for_copies();
}

template <class T, bool kSmall>
__device__ __forceinline__ void store_rows(const Params& p, int32_t own_row, bool is_bad, int tile,
                                           const Sums<kSmall>& sums) {
  const unsigned bad_rows = __ballot_sync(kAllLanes, is_bad);
#pragma unroll
  for (int at = 0; at < 8; ++at) {
    const int n = at / 2, side = at % 2;
    const int owner = 8 * n + lane_id() % 4 * 2 + side;
    const int32_t row = __shfl_sync(kAllLanes, own_row, owner);
    const float spoiler = (bad_rows >> owner & 1) != 0 ? poison<float>() : 0;
#pragma unroll
    for (int j = 0; j < sums.kBlocks; j += 2) {
      const int output = tile * kOutputs + output_of(j, lane_id() / 4, 0);
      Pack<T, 4> four;
      for (int v = 0; v < 4; ++v) four.at[v] = T(sums.at[j + v / 2][n][v % 2 * 2 + side] + spoiler);
      T* out = static_cast<T*>(p.out) + int64_t{row} * p.outputs + output;
      if (row < 0 || output >= p.outputs) continue;
      if (p.outputs % 4 == 0) {
        *reinterpret_cast<Pack<T, 4>*>(out) = four;
      } else {
#pragma unroll
        for (int v = 0; v < 4; ++v) {
          if (output + v < p.outputs) out[v] = four.at[v];
        }
      }
    }
  }
}

template <class T, bool kSmall, bool kWeighted>
__global__ void __launch_bounds__(kThreads, kSmall ? 4 : 3)
    one_cell_kernel(const __grid_constant__ Params p, unsigned output_tiles) {
  Shared& shared = dynamic_shared<Shared>();
  const Geometry& g = p.geometry;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0), tile = blockIdx.x % output_tiles;
  CellChains chains(p.chains, reinterpret_cast<char*>(&shared + 1) + warp * p.chains.bytes());
  uint32_t record = blockIdx.x / output_tiles;
  const int64_t n = int64_t{record} * kThreads + threadIdx.x;
  const int32_t i = n < g.lists.rows ? static_cast<int32_t>(Chunk{p.order, 0, 0}[n]) : -1;
  Sums<kSmall> sums;
  bool is_bad = false;
  for (int done = 0;; done += p.chains.room) {
    const Row row = i >= 0 ? g.short_row(i) : Row{0, 0, true};
    const int left = (row.valid ? static_cast<int>(row.size()) : 1) - done;
    // In a cloud's list of itself, this brings each point's features into L2 in time.
    if (i >= 0 && g.lists.rows == g.lists.columns)
      prefetch(static_cast<const char*>(p.features) + int64_t{i} * p.row_bytes);
    is_bad |= chains.fill(g, i, row.valid, row.begin + done, min(left, p.chains.room));
    const bool has_more = __any_sync(kAllLanes, __syncthreads_or(left > p.chains.room));
    if (p.lists.records != nullptr && tile == 0)
      record = write_lists(p.lists, chains, shared, warp, i, record, has_more);
    if (p.out != nullptr)
      apply_filter<T, kSmall, kWeighted>(p, chains, shared,
                                         find_used_cells(p, chains, shared, warp), tile, sums);
    if (!has_more) break;
  }
  if (p.out != nullptr) store_rows<T>(p, i, is_bad, tile, sums);
}

// A block takes a stage, and a thread one lane's part of a fragment.
template <class T>
__global__ void __launch_bounds__(sizeof(Stage) / sizeof(Fragment))
    arrange_filter_kernel(FilterView<const void*> filters, int cells, int slices, int channels,
                          int outputs, Stage* out, float* scales) {
  const int slice = blockIdx.x % slices, cell = blockIdx.x / slices % cells,
            tile = blockIdx.x / slices / cells;
  const int j = threadIdx.x / kWarp / kDepth, k = threadIdx.x / kWarp % kDepth;
  constexpr int kInWord = 4 / sizeof(T);
  Pack<T, kPacked<T>> values{};
  for (int v = 0; v < kPacked<T>; ++v) {
    const int word = v / kInWord, output = tile * kOutputs + output_of(j, lane_id() / 4, word % 2);
    const int channel = slice * kSlice<T> + (kIsHalf<T> ? k / 2 * 32 : 0) +
                        lane_id() % 4 * kPacked<T> + (k % 2 * 2 + word / 2) * kInWord + v % kInWord;
    if (channel < channels && output < outputs)
      values.at[v] = filters.at<const T>(cell, channel, output);
  }
  auto fragment = bit_cast<Fragment>(values);
  if constexpr (!kIsHalf<T>) {
    auto& words = fragment.at;
    const float lift =
        __syncthreads_or(is_sizable(words[0] | words[1] | words[2] | words[3])) ? 1 : kLift;
    if (threadIdx.x == 0) scales[blockIdx.x] = 1 / lift;
    for (int v = 0; v < 4; ++v) {
      const float value = values.at[v] * lift;
      words[v] = k < 2 ? left_rest(value, rounded(value)) : __float_as_uint(rounded(value));
    }
  }
  out[blockIdx.x].fragments[j][k][lane_id()] = fragment;
}

// A broken row counts as an edge.
CellLists new_lists(const CudaContext& context, const Lists& lists, const CellChains::Shape& shape,
                    int64_t tiles) {
  const auto edges = static_cast<uint32_t>(lists.entries + lists.rows),
             later = static_cast<uint32_t>(lists.entries / shape.room);
  const CellLists out{static_cast<int>(tiles),
                      shape.cells,
                      {edges, later},
                      context.scratch<CellLists::Cursors>(1),
                      context.scratch<uint32_t>((tiles + later) * (shape.cells + 2)),
                      context.scratch<int2>(edges),
                      shape.has_weights ? context.scratch<float>(edges) : nullptr};
  check_cuda(cudaMemsetAsync(out.cursors, 0, sizeof(CellLists::Cursors), context.stream));
  return out;
}

}  // namespace

void one_cell_sweep(const CudaContext& context, const SweepParams& p,
                    PointRows<const void*> features) {
  const Geometry& g = p.geometry;
  const bool has_weights = g.weights != nullptr || g.window != Window::None;
  const bool are_long = !has_weights && g.lists.entries > 20 * g.lists.rows && g.cells() <= 64;
  const CellChains::Shape chains{g.cells(), are_long ? 64 : 30, has_weights};
  const int64_t tiles = ceil_div(g.lists.rows, kThreads);
  const int64_t output_tiles = p.row_result != nullptr ? ceil_div(p.outputs, kOutputs) : 1;
  const bool wants_lists = p.filter_result.data != nullptr;
  const CellLists lists = wants_lists ? new_lists(context, g.lists, chains, tiles) : CellLists{};
  dispatch<Half, BFloat16, float>(features.dtype, [&]<class T>(T) {
    const auto slices = static_cast<int>(ceil_div(features.channels, kSlice<T>));
    const int64_t stages = p.row_result != nullptr ? output_tiles * g.cells() * slices : 0;
    auto* filters = context.scratch<Stage>(stages);
    auto* scales = context.scratch<float>(stages);
    launch(context, arrange_filter_kernel<T>, {stages, sizeof(Stage) / sizeof(Fragment)}, p.filters,
           g.cells(), slices, p.column_values.channels, p.outputs, filters, scales);
    const Params params{g,
                        p.order,
                        chains,
                        features.data,
                        static_cast<int>(features.channels * sizeof(T)),
                        slices,
                        static_cast<int>(p.outputs),
                        filters,
                        scales,
                        p.row_result,
                        lists};
    const bool is_small = p.outputs <= 32 && (!kIsHalf<T> || features.channels <= 32);
    const auto kernel =
        has_weights ? (is_small ? one_cell_kernel<T, true, true> : one_cell_kernel<T, false, true>)
                    : (is_small ? one_cell_kernel<T, true, !kIsHalf<T>>
                                : one_cell_kernel<T, false, !kIsHalf<T>>);
    launch(context, kernel,
           {tiles * output_tiles, kThreads, sizeof(Shared) + kWarps * chains.bytes()}, params,
           output_tiles);
  });
  if (wants_lists) one_cell_filter_result(context, p, features, lists);
}

}  // namespace torch_ops::continuous_conv
