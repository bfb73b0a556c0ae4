// The filter's gradient where each edge meets one cell: for each cell, the product of its edges'
// features and row values, with the edges as the depth.
//
// A warp keeps 64 x 64 sums of one cell in registers, for a range of the tiles of rows. It gathers
// both operands into a ring of stages of its own. The ranges are short, so that the warps of all
// cells find each other's rows in L2.

#include "common/cuda/tf32.cuh"
#include "continuous_conv/cuda/cell_lists.cuh"
#include "continuous_conv/cuda/launchers.h"

namespace torch_ops::continuous_conv {
namespace {

constexpr int kWarps = 2;
constexpr int kSide = 64;
constexpr int kStages = 3;

using Sums = float[kSide / 16][kSide / 8][4];

template <class T>
struct alignas(128) Stage {
  static constexpr int kEdges = 32 / sizeof(T);
  static constexpr int kChunks = kSide * sizeof(T) / 16;

  uint4 chunks[2][kEdges][kChunks];  // of the features, and of the row values
  float weights[kEdges];

  // Swizzled, so that the fragments' reads meet no bank twice.
  __device__ uint4& at(int operand, int edge, int chunk) {
    return chunks[operand][edge][chunk ^ (kIsHalf<T> ? edge % 8 : edge % 4 * 2)];
  }
};

// The channel of the v-th of the eight values that a lane of `group` supplies for an edge.
template <class T>
__device__ int channel_of(int v, int group) {
  return kIsHalf<T> ? 8 * v + group : v / 4 * 32 + group * 4 + v % 4;
}

struct Params {
  CellLists lists;
  const void* operands[2];  // the features, and the row values
  int row_bytes[2];
  int groups;    // of cells
  int sides[2];  // how many times kSide each operand has
  int splits;
  Pack<float, 4>* parts;  // [splits, sides, sides, cells, kSide kSide / 4], as the lanes hold them
};

// 16-bit products are exact. With weights they are TF32's, which has float32's range.
template <class T, bool kWeighted>
__device__ __forceinline__ void add_halves(Stage<T>& stage, Sums& sums) {
  const int block = lane_id() / 8, line = lane_id() % 8;
  const auto widened = [](uint32_t word, int side) {
    return widen(bit_cast<Pack<T, 2>>(word).at[side]);
  };
  Fragment a[4][kWeighted ? 2 : 1];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const Fragment given = load_transposed(&stage.at(0, line + block / 2 * 8, 2 * j + block % 2));
    a[j][0] = given;
#pragma unroll
    for (int at = 0; kWeighted && at < 8; ++at) {
      const int k = at / 4, side = at / 2 % 2;
      const float x =
          widened(given.at[2 * k + at % 2], side) * stage.weights[8 * k + lane_id() % 4 * 2 + side];
      a[j][k].at[at % 4] = to_tf32(x);
    }
  }
#pragma unroll
  for (int n = 0; n < 8; n += 2) {
    const Fragment b = load_transposed(&stage.at(1, line + block % 2 * 8, n + block / 2));
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const uint32_t pair[2] = {__float_as_uint(widened(b.at[at], 0)),
                                __float_as_uint(widened(b.at[at], 1))};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if constexpr (kWeighted) {
          mma<float>(sums[j][n + at / 2], a[j][at % 2], pair);
        } else if (at % 2 == 0) {
          mma<T>(sums[j][n + at / 2], a[j][0], b.at + at);
        }
      }
    }
  }
}

// Tensor cores truncate as they sum, so a stage starts from zero and is added with proper rounding.
template <bool kWeighted>
__device__ __forceinline__ void add_floats(Stage<float>& stage, Sums& sums) {
  float values[2][2][8];  // by operand, edge and channel
  float scale = 1;
#pragma unroll
  for (int operand = 0; operand < 2; ++operand) {
    uint32_t bits = 0;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int edge = lane_id() % 4 + at / 2 * 4;
      const auto four =
          bit_cast<Pack<float, 4>>(stage.at(operand, edge, lane_id() / 4 + at % 2 * 8));
      for (int v = 0; v < 4; ++v) {
        const float x = kWeighted && operand == 0 ? four.at[v] * stage.weights[edge] : four.at[v];
        values[operand][at / 2][at % 2 * 4 + v] = x, bits |= __float_as_uint(x);
      }
    }
    if (!__any_sync(kAllLanes, is_sizable(bits))) {
      for (int at = 0; at < 16; ++at) values[operand][at / 8][at % 8] *= kLift;
      scale /= kLift;
    }
  }
  Fragment a[4], a_rest[4];
#pragma unroll
  for (int at = 0; at < 16; ++at) {
    const float x = values[0][at / 2 % 2][at / 4 * 2 + at % 2];
    a[at / 4].at[at % 4] = __float_as_uint(x),
                      a_rest[at / 4].at[at % 4] = left_rest(x, truncated(x));
  }
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    const float x = values[1][0][n], y = values[1][1][n];
    const uint32_t b[2] = {__float_as_uint(x), __float_as_uint(y)},
                   b_rest[2] = {right_rest(x), right_rest(y)};
    float products[4][4] = {};
    for (int j = 0; j < 4; ++j) mma<BFloat16>(products[j], a_rest[j], b_rest);
    for (int j = 0; j < 4; ++j) mma<float>(products[j], a[j], b);
    for (int at = 0; at < 16; ++at) sums[at / 4][n][at % 4] += products[at / 4][at % 4] * scale;
  }
}

// One cell's edges in a range of tiles. A record is loaded two batches ahead, and its edges come
// into L2 one batch ahead.
class Feed {
 public:
  __device__ Feed(const CellLists& lists, int cell, int first_tile, int end_tile)
      : lists_(lists), cell_(cell), tile_(first_tile), end_tile_(end_tile) {
    near_ = load(0);
    far_ = load(near_.next);
  }

  // The first of the next `count` edges, and how many of them there are; 0 at the end.
  __device__ uint2 take(uint32_t count) {
    while (place_ == end_ && near_.exists) {
      // The reductions prove these uniform.
      place_ = greatest_of_lanes(near_.begin), end_ = greatest_of_lanes(near_.end), near_ = far_;
      if (const uint32_t ahead = near_.begin + 16 * lane_id(); ahead < near_.end) {
        prefetch(lists_.pairs + ahead);
        if (lists_.weights != nullptr) prefetch(lists_.weights + ahead);
      }
      far_ = load(near_.next);
    }
    count = min(count, end_ - place_), place_ += count;
    return {place_ - count, count};
  }

 private:
  struct Batch {
    uint32_t begin, end, next;
    bool exists;
  };

  __device__ Batch load(uint32_t next) {
    next = greatest_of_lanes(next);
    if (next == 0 && tile_ == end_tile_) return {};
    const uint32_t* record = lists_.record(next != 0 ? next : tile_++);
    return {record[cell_], record[cell_ + 1], record[lists_.cells + 1], true};
  }

  const CellLists& lists_;
  int cell_, tile_, end_tile_;
  uint32_t place_ = 0, end_ = 0;
  Batch near_, far_;
};

template <class T, bool kWeighted>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    filter_kernel(const __grid_constant__ Params p) {
  using S = Stage<T>;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  S* stages = &dynamic_shared<S>() + warp * kStages;
  const int cell = blockIdx.x % p.groups * kWarps + warp, part = blockIdx.x / p.groups;
  const int split = part / p.sides[1] / p.sides[0], chunk = lane_id() % S::kChunks;
  const int sides[2] = {part / p.sides[1] % p.sides[0], part % p.sides[1]};
  if (cell >= p.lists.cells || __any_sync(kAllLanes, p.lists.cursors->has_overflowed != 0)) return;
  Feed feed(p.lists, cell, int64_t{p.lists.tiles} * split / p.splits,
            int64_t{p.lists.tiles} * (split + 1) / p.splits);

  // A lane copies one chunk of four edges. Channels past the end repeat the last, and edges past
  // the end the first, as zeros.
  constexpr int kApart = kWarp / S::kChunks;
  const char* from[2];
  for (int operand = 0; operand < 2; ++operand)
    from[operand] = static_cast<const char*>(p.operands[operand]) +
                    min(16 * (sides[operand] * S::kChunks + chunk), p.row_bytes[operand] - 16);
  struct Edges {  // one for each lane
    int count;
    int2 pair;
    float weight;
  };
  const auto read_edges = [&] {
    const uint2 range = feed.take(kWarp);
    Edges edges{static_cast<int>(range.y)};
    const uint32_t at = range.x + (lane_id() < range.y ? lane_id() : 0);
    if (range.y > 0) edges.pair = p.lists.pairs[at];
    if (kWeighted && lane_id() < range.y) edges.weight = p.lists.weights[at];
    return edges;
  };
  const auto gather = [&](S& stage, const Edges& edges, int first) {
    if (kWeighted && static_cast<unsigned>(lane_id() - first) < S::kEdges)
      stage.weights[lane_id() - first] = edges.weight;
    const uint32_t points[2] = {static_cast<uint32_t>(max(edges.pair.y, 0)),
                                static_cast<uint32_t>(edges.pair.x)};
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      const int operand = at % 2, edge = at / 2 * kApart + lane_id() / S::kChunks;
      const uint64_t point = __shfl_sync(kAllLanes, points[operand], first + edge);
      copy_async_cached(&stage.at(operand, edge, chunk),
                        from[operand] + point * static_cast<uint32_t>(p.row_bytes[operand]),
                        first + edge < edges.count);
    }
  };

  Sums sums = {};
  int least_column = 0, slot = 0, gathered = 0;
  // Adds the oldest stage, which is step - (kStages - 1).
  const auto advance = [&](int step) {
    slot = slot + 1 < kStages ? slot + 1 : 0;
    wait_for_earlier_copies<kStages - 1>();
    __syncwarp();
    if (step < kStages - 1) return;
    if constexpr (kIsHalf<T>) {
      add_halves<T, kWeighted>(stages[slot], sums);
    } else {
      add_floats<kWeighted>(stages[slot], sums);
    }
    __syncwarp();
  };
  for (Edges next = read_edges(); next.count > 0;) {
    const Edges edges = next;
    least_column = min(least_column, edges.pair.y);
    next = read_edges();
#pragma unroll 1
    for (int first = 0; first < edges.count; first += S::kEdges)
      gather(stages[slot], edges, first), advance(gathered++);
  }
#pragma unroll 1
  for (int step = gathered; step < gathered + kStages - 1; ++step) advance(step);

  const float spoiler = __any_sync(kAllLanes, least_column < 0) ? poison<float>() : 0;
  Pack<float, 4>* out =
      p.parts + (int64_t{part} * p.lists.cells + cell) * (kSide * kSide / 4) + lane_id();
#pragma unroll
  for (int at = 0; at < 32; ++at) {
    const float* four = sums[at / 8][at % 8];
    out[at * kWarp] = {four[0] + spoiler, four[1] + spoiler, four[2] + spoiler, four[3] + spoiler};
  }
}

template <class T>
struct AddParts {
  Params p;
  int64_t count;  // of one split's sums
  int64_t channels, outputs;
  FilterView<void*> out;

  __device__ void operator()(int64_t at) const {
    const int own = at % (kSide * kSide), lane = own / 4 % kWarp, j = own / 4 / kWarp / 8,
              n = own / 4 / kWarp % 8;
    const auto matrix = static_cast<int>(at / (kSide * kSide)), part = matrix / p.lists.cells;
    const int channel = part / p.sides[1] * kSide + channel_of<T>(2 * j + own / 2 % 2, lane / 4);
    const int output = part % p.sides[1] * kSide + channel_of<T>(n, lane % 4 * 2 + own % 2);
    if (channel >= channels || output >= outputs) return;
    const int splits = p.lists.cursors->has_overflowed != 0 ? 0 : p.splits;
    double sum = splits > 0 ? 0 : poison<double>();
#pragma unroll 8
    for (int split = 0; split < splits; ++split)
      sum += reinterpret_cast<const float*>(p.parts)[split * count + at];
    out.at<T>(matrix % p.lists.cells, channel, output) = T(static_cast<float>(sum));
  }
};

}  // namespace

void one_cell_filter_result(const CudaContext& context, const SweepParams& p,
                            PointRows<const void*> features, const CellLists& lists) {
  dispatch<Half, BFloat16, float>(features.dtype, [&]<class T>(T) {
    constexpr int kPacked = 16 / sizeof(T);
    const PointRows<const void*> values =
        padded_rows(context, p.geometry.lists.rows, {features.dtype, p.outputs, p.row_values},
                    {features.dtype, ceil_div(p.outputs, kPacked) * kPacked});
    constexpr int kBytes = kStages * sizeof(Stage<T>);
    const auto groups = static_cast<int>(ceil_div(lists.cells, kWarps));
    Params params{lists,
                  {features.data, values.data},
                  {static_cast<int>(features.channels * sizeof(T)),
                   static_cast<int>(values.channels * sizeof(T))},
                  groups,
                  {static_cast<int>(ceil_div(features.channels, kSide)),
                   static_cast<int>(ceil_div(values.channels, kSide))}};
    const int64_t parts = params.sides[0] * params.sides[1],
                  count = parts * lists.cells * kSide * kSide;
    // Five waves of blocks, with ranges that are worth their sums and short enough for float32.
    const auto kernel = lists.weights != nullptr ? filter_kernel<T, true> : filter_kernel<T, false>;
    const int64_t even =
        5 * resident_blocks(context, kernel, kWarps * kWarp, kBytes * kWarps) / (groups * parts);
    params.splits = static_cast<int>(
        greater(lesser(even, ceil_div(lists.tiles, 2)), ceil_div(lists.tiles, 256)));
    params.parts = context.scratch<Pack<float, 4>>(params.splits * count / 4);
    launch(context, kernel, {params.splits * parts * groups, kWarps * kWarp, kBytes * kWarps},
           params);
    for_each(context, count,
             AddParts<T>{params, count, p.column_values.channels, p.outputs, p.filter_result});
  });
}

}  // namespace torch_ops::continuous_conv
