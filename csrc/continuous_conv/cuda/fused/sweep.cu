// A sweep whose patches stay on the multiprocessor.
//
// A block takes up to 64 rows, and makes their patches a slice at a time, in shared memory: see
// patches.cuh. Then its four warpgroups multiply the slice by the filter. They deal out up to four
// tiles of 64 outputs, and those of one tile deal out the slice.

#include "continuous_conv/cuda/fused/filter_gradient.cuh"
#include "continuous_conv/cuda/fused/product.cuh"

namespace torch_ops::continuous_conv::fused {
namespace {

constexpr int kThreads = kWarps * kWarp;
constexpr int kSumsLine = kWarpgroups * kSide + 4;  // of a row, staggered over the banks
static_assert(kThreads == kWarpgroups * kWarpgroup && kThreads == 8 * kSide);

// In shared memory, each part of a slice is pieces of the lanes' values: the first of all lanes,
// then the second, and so on.
template <class F>
struct SliceLayout {
  static constexpr int kPieceValues = lesser(8, Slice<F>::kLaneValues);
  static constexpr int kPieces = Slice<F>::kLaneValues / kPieceValues;
  static constexpr int kDepth = kWarp * Slice<F>::kLaneValues;

  static constexpr int kBatches = kDepth / kBatchDepth<F::kParts>;
  static_assert(kDepth == kTileCells * F::kGroupChannels && kBatches == kWarpgroups * F::kWords);

  __device__ static Element element(int depth) {
    const int piece = depth / (kWarp * kPieceValues);
    return Slice<F>::element(depth / kPieceValues % kWarp,
                             piece * kPieceValues + depth % kPieceValues);
  }
};

struct ScaledFilter {
  FilterBatch* batches;  // [output tiles, groups, tiles, batches of a slice]
  // [padded outputs]: entry = scaled entry x 2^(this - channel's exponent - kTop)
  int32_t* exponents;
};

// A job that writes it. A block takes one output.
template <class T, class F>
struct ScaleFilter {
  using Layout = SliceLayout<F>;
  FilterView<const void*> filters;
  int cells, channels, outputs, tiles, slices;
  const int32_t* channel_exponents;
  ScaledFilter out;
  int padded_outputs;

  TORCH_OPS_HD int64_t blocks() const { return padded_outputs; }

  struct Entry {
    float value;
    int channel_exponent;
  };

  // The one that meets number `at` of a row's slices.
  __device__ Entry entry(int at, int output) const {
    const int slice = at / Layout::kDepth, group = slice / tiles;
    const Element element = Layout::element(at % Layout::kDepth);
    const int cell = (slice - group * tiles) * kTileCells + element.cell;
    const int channel = group * F::kGroupChannels + element.channel;
    const bool exists = cell < cells && channel < channels && output < outputs;
    return {exists ? widen(filters.at<const T>(cell, channel, output)) : 0,
            channel_exponents[channel]};
  }

  __device__ void operator()(int64_t block) const {
    const int output = static_cast<int>(block), depth = slices * Layout::kDepth;
    int top = kNothing;
#pragma unroll 8
    for (int at = threadIdx.x; at < depth; at += kJobThreads) {
      const Entry e = entry(at, output);
      top = max(top, exponent_of(e.value) + e.channel_exponent);
    }
    top = block::reduce(top, cg::greater<int>());
    if (threadIdx.x == 0) out.exponents[output] = top;

    FilterBatch* batches = out.batches + int64_t{output / kSide} * slices * Layout::kBatches;
    const auto value = [&](int at) {
      const Entry e = entry(at, output);
      return scaled(e.value, e.channel_exponent - top + kTop);
    };
#pragma unroll 4
    for (int at = 2 * threadIdx.x; at < depth; at += 2 * kJobThreads) {
      batches[at / kBatchDepth<F::kParts>].put(output % kSide, at % kBatchDepth<F::kParts>,
                                               split<F::kParts>(value(at), value(at + 1)));
    }
  }
};

constexpr int kWarpRows = kSide / kWarps;

struct BlockRanges {
  uint2 of[kWarps][2][kWarpRows + 1];
};

struct Params {
  MappedEdges edges;
  ScaledPoints points;
  ScaledFilter filter;
  PointRows<void*> out;  // its data may be null
  bool* redone;
  int block_rows, warp_rows;

  int first, last;  // the items of this launch
  int first_output;
  int tiles_shift;  // the launch has 1, 2 or 4 tiles of outputs
  StoredPatches patches;
  int ranges_at;  // in shared memory, after the slices or the sums
};

template <class F>
__device__ void store_slice(const Params& p, char* shared, int top, unsigned slot, int number,
                            const Slice<F>& slice) {
  using Layout = SliceLayout<F>;
  constexpr int kPairs = Layout::kPieceValues / 2;
  Pack<uint32_t, F::kParts> pairs[Slice<F>::kLaneValues / 2];
#pragma unroll
  for (int n = 0; n < Slice<F>::kLaneValues / 2; ++n) pairs[n] = slice.pair(n);

  const int panel = panel_bytes(p.block_rows), byte = lane_id() * 4 * kPairs;
  char* own = shared + byte / kLineBytes * panel + swizzled(slot, byte % kLineBytes);
#pragma unroll
  for (int at = 0; at < F::kParts * Layout::kPieces; ++at) {
    Pack<uint32_t, kPairs> piece;
    for (int n = 0; n < kPairs; ++n)
      piece.at[n] = pairs[at % Layout::kPieces * kPairs + n].at[at / Layout::kPieces];
    *reinterpret_cast<Pack<uint32_t, kPairs>*>(own + at * kPairs * panel) = piece;
  }

  if (p.patches.vectors == nullptr) return;
  Fragment* stored =
      p.patches.at(top - p.first + slot, 4 * F::kWords * number + lane_id() / 8, lane_id() % 8);
#pragma unroll
  for (int v = 0; v < F::kWords; ++v) {
    constexpr int kEach = 4 / F::kParts;
    const auto word = [&](int n) { return pairs[v * kEach + n % kEach].at[n / kEach]; };
    __stcs(reinterpret_cast<uint4*>(stored + v * 4 * kStep * 8),
           {word(0), word(1), word(2), word(3)});
  }
}

template <class F>
__device__ void apply_filter(const Params& p, const char* shared, int warpgroup, int number,
                             Sums& totals, const auto& hook) {
  using Layout = SliceLayout<F>;

  const int tile = p.first_output / kSide + (warpgroup & ((1 << p.tiles_shift) - 1));
  const bool has_outputs = tile * kSide < p.out.channels;
  const int count = F::kWords << p.tiles_shift, first = (warpgroup >> p.tiles_shift) * count;
  const int64_t slice =
      int64_t{has_outputs ? tile : 0} * p.points.groups * p.edges.tiling.tiles + number;
  const int panel = panel_bytes(p.block_rows);

  const auto use = [&](int n, const Fragment(&a)[4]) {
    hook(n);
    const unsigned batch = first + n;
    const uint32_t high =
        shared_address(shared) + batch / F::kParts * panel + batch % F::kParts * (kLineBytes / 2);
    if constexpr (F::kParts == 1) {
      totals.multiply<1>(a, high, high, p.block_rows, true);
    } else {
      Sums sums;  // as in add_product
      sums.multiply<2>(a, high, high + 2 * Layout::kDepth / kLineBytes * panel, p.block_rows,
                       false);
      for (int at = 0; at < 32; ++at) totals.at[at] += sums.at[at];
    }
  };
  stream_filter(p.filter.batches + slice * Layout::kBatches + first, has_outputs ? count : 0, use);
}

template <class T>
__device__ void store_four(PointRows<void*> out, int64_t row, int output,
                           const float (&values)[4]) {
  T* at = static_cast<T*>(out.data) + row * out.channels + output;
  const Pack<T, 4> four{T(values[0]), T(values[1]), T(values[2]), T(values[3])};
  if (out.channels % 4 == 0) {
    *reinterpret_cast<Pack<T, 4>*>(at) = four;
    return;
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    if (output + c < out.channels) at[c] = four.at[c];
  }
}

// Adds up the warpgroups' sums. Eight lanes store a row.
//
// What float16 could not hold of the operands is below a known level. A row whose results all come
// near that is marked, and add_long_rows does it again.
__device__ void store_rows(const Params& p, char* shared, int top, float trusted,
                           const Sums& totals) {
  const int slot = threadIdx.x / 8;
  const bool exists = slot < p.block_rows && top + slot < p.last;
  const Item item = exists ? p.edges.items[top + slot] : Item{-1};
  const auto sums = [&](int warpgroup, int row) {
    return reinterpret_cast<float*>(shared) + row * kSumsLine + warpgroup * kSide;
  };
  __syncthreads();
  float* first = sums(threadIdx.x / kWarpgroup, Sums::row(0, 0)) + Sums::line(0);
#pragma unroll
  for (int at = 0; at < 32; ++at) {
    if (at % 8 == 0 && 2 * at >= p.block_rows) break;
    first[(at / 4 * 8 + at % 2) * kSumsLine + at / 2 % 2 * 8] = totals.at[at];
  }
  __syncthreads();

  bool is_trusted = false, has_filter = false;
#pragma unroll 1
  for (int own = threadIdx.x % 8 * 4; own < kSide << p.tiles_shift; own += 32) {
    const int output = p.first_output + own;
    if (item.row < 0 || output >= p.out.channels) break;
    const auto exponents = *reinterpret_cast<const Pack<int32_t, 4>*>(p.filter.exponents + output);
    float values[4] = {};
#pragma unroll 1
    for (int part = own / kSide; part < kWarpgroups; part += 1 << p.tiles_shift) {
      const auto four = *reinterpret_cast<const Pack<float, 4>*>(sums(part, slot) + own % kSide);
      for (int c = 0; c < 4; ++c) values[c] += four.at[c];
    }
    for (int c = 0; c < 4; ++c) {
      is_trusted |= !(fabsf(values[c]) < trusted), has_filter |= is_something(exponents.at[c]);
      values[c] = item.exponent == kBroken
                      ? poison<float>()
                      : scaled(values[c], item.exponent + exponents.at[c] - 2 * kTop);
    }
    if (p.out.dtype == DType::Float) store_four<float>(p.out, item.row, output, values);
    if (p.out.dtype == DType::Half) store_four<Half>(p.out, item.row, output, values);
    if (p.out.dtype == DType::BFloat16) store_four<BFloat16>(p.out, item.row, output, values);
  }
  const auto in_row = [](bool value) {
    return (__ballot_sync(kAllLanes, value) >> lane_id() / 8 * 8 & 0xff) != 0;
  };
  const bool is_doubtful = in_row(has_filter) & !in_row(is_trusted);
  if (is_doubtful && threadIdx.x % 8 == 0 && is_something(item.exponent) &&
      item.exponent != kBroken)
    p.redone[item.row] = true;
}

// One of a block's slices, in the order in which it makes them.
struct Turn {
  int top;  // the first item
  int group, tile;

  __device__ bool is_first() const { return (group | tile) == 0; }
  __device__ int slice(const Params& p) const { return group * p.edges.tiling.tiles + tile; }
  __device__ Turn next(const Params& p) const {
    if (tile + 1 < p.edges.tiling.tiles) return {top, group, tile + 1};
    return group + 1 < p.points.groups
               ? Turn{top, group + 1, 0}
               : Turn{top + static_cast<int>(gridDim.x) * p.block_rows, 0, 0};
  }

  // As SliceMaker takes them.
  __device__ Ranges ranges(const Params& p, int warp) const {
    const Turn after = next(p);
    const bool is_after = lane_id() == p.warp_rows;
    const int item = warp + (is_after ? after.top : top + kWarps * lane_id());
    return {p.edges, lane_id() <= p.warp_rows && item < p.last, item, is_after ? after.tile : tile};
  }
};

template <class F, bool kWholeLines, int kEarly = F::kParts == 1>
__global__ void __launch_bounds__(kThreads, 1) sweep_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char shared[];
  // Scaled results are below 2^30, and their rounding errors near 2^-2, or 2^-7 in two parts.
  constexpr float kTrusted = F::kParts == 1 ? 0x1p9F : 0x1p12F;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);

  Turn turn{p.first + static_cast<int>(blockIdx.x) * p.block_rows, 0, 0};
  // This turn's and the next's, by turns.
  auto& ranges = reinterpret_cast<BlockRanges*>(shared + p.ranges_at)->of[warp];
  int side = 0;
  const auto keep = [&](const Ranges& loaded, int at) {
    if (lane_id() <= kWarpRows) ranges[at][lane_id()] = {loaded.begin, loaded.end};
    loaded.prefetch_edges<F::kParts>(p.edges);
  };
  keep(turn.ranges(p, warp), 0);
  keep(turn.next(p).ranges(p, warp), 1);
  __syncwarp();
  SliceMaker<F, kWholeLines> maker(p.edges, p.warp_rows, ranges[0]);
  const auto start = [&](const Turn& next) {
    maker.start(p.points.group<F>(next.group), next.tile, ranges[side]);
  };
  start(turn);
  while (turn.top < p.last) {
    const int top = turn.top;
    Sums totals{};
    do {
      const int number = turn.slice(p);

      __syncthreads();
      maker.sum([&](int row, const Slice<F>& slice) {
        store_slice(p, shared, top, warp + kWarps * row, number, slice);
      });
      publish_panels();
      turn = turn.next(p), side ^= 1;
      const Ranges coming = turn.next(p).ranges(p, warp);
      if (kEarly == 1) start(turn);
      if (p.out.data != nullptr)
        apply_filter<F>(p, shared, warp / 4, number, totals, [&](int n) {
          if (kEarly == 2 && n == warp / 4) start(turn);
        });
      __syncwarp();
      keep(coming, side ^ 1);
      if (kEarly == 0) start(turn);
    } while (!turn.is_first());
    if (p.out.data != nullptr) store_rows(p, shared, top, kTrusted, totals);
  }
}

template <class F>
void sweep_chunk(const CudaContext& context, Params params) {
  const int rows = params.block_rows;
  const size_t slice_bytes =
      4 * F::kWords * panel_rows(context.chip.has_wgmma, rows) * size_t{kLineBytes};
  params.ranges_at = greater(slice_bytes, sizeof(float) * rows * kSumsLine);
  const Grid grid{
      lesser<int64_t>(ceil_div(params.last - params.first, rows), context.chip.multiprocessors),
      kThreads, params.ranges_at + sizeof(BlockRanges)};
  if constexpr (std::is_same_v<F, Format<1, 4>>) {  // TUNE
    if (const char* v = getenv("EARLY"); v && *v != '1')
      return launch(context, *v == '0' ? sweep_kernel<F, true, 0> : sweep_kernel<F, true, 2>, grid,
                    params);
  }
  launch(context,
         params.edges.tiling.size[0] % 4 == 0 ? sweep_kernel<F, true> : sweep_kernel<F, false>,
         grid, params);
}

// Where most rows are empty: zeroes the results, and lists each other row at its first edge. A
// broken row takes the last place. Rows stay marked unless map_edges meets them.
void list_rows(const CudaContext& context, const SweepParams& p, int32_t* order) {
  const Geometry& g = p.geometry;
  const int64_t row_bytes = p.outputs * (p.column_values.dtype == DType::Float ? 4 : 2);
  auto* out = static_cast<char*>(p.row_result);
  if (out != nullptr) check_cuda(cudaMemsetAsync(out, 0, g.lists.rows * row_bytes, context.stream));
  check_cuda(cudaMemsetAsync(order, 0xff, sizeof(int32_t) * (g.lists.entries + 1), context.stream));
  for_each(context, g.lists.rows, [=, redone = p.redone] __device__(int64_t i) {
    const Row row = g.short_row(i);
    redone[i] = row.size() > 0;
    if (row.size() > 0 || !row.valid) order[row.valid ? row.begin : g.lists.entries] = i;
    if (!row.valid && out != nullptr) memset(out + i * row_bytes, 0xff, row_bytes);  // NaN
  });
}

template <class T, class F>
void sweep(const CudaContext& context, const SweepParams& p) {
  const Geometry& g = p.geometry;
  const FusedPlan& plan = p.plan.fused;
  const bool by_filter = p.filter_result.data != nullptr;
  const auto outputs = static_cast<int>(p.outputs);
  const int padded_outputs = p.row_result != nullptr ? ceil_div(outputs, kSide) * kSide : 0;

  ScaledPoints points(p.column_values, g, F::kGroupChannels, plan.copies_by_edge);
  MappedEdges edges(g, 1, p.plan.rows);
  const int slices = points.groups * edges.tiling.tiles;
  ScaledFilter filter{};
  FilterGradient gradient(context, p, slices);
  unsigned long long* placed = nullptr;
  int32_t* listed = nullptr;
  allocate_together(context, [&](const auto& place) {
    points.lay_out(place, F::kWords);
    edges.lay_out(place, F::kParts);
    place(filter.batches, int64_t{padded_outputs / kSide} * slices * SliceLayout<F>::kBatches);
    place(filter.exponents, padded_outputs);
    place(placed, 1);
    if (plan.lists_rows) place(listed, p.plan.rows);
    if (by_filter) gradient.lay_out(place);
  });

  if (plan.lists_rows) list_rows(context, p, listed);
  sample_channels(context, points, nullptr, {placed, gradient.exponents, by_filter ? outputs : 0});
  launch_together(context,
                  ScaleFilter<T, F>{
                      p.filters, g.cells(), static_cast<int>(p.column_values.channels), outputs,
                      edges.tiling.tiles, slices, points.channel_exponents, filter, padded_outputs},
                  ScalePoints<T, F>{points});
  map_edges(context, {g, plan.lists_rows ? listed : p.order, F::kParts, F::kWords, points, edges,
                      placed, p.redone, by_filter, 0});
  if (by_filter) gradient.find_exponents(edges);

  Params params{edges,
                points,
                filter,
                {p.column_values.dtype, outputs, p.row_result},
                p.redone,
                plan.block_rows,
                plan.block_rows / kWarps};
  for (int64_t first = 0; first < p.plan.rows; first += p.plan.chunk_rows) {
    const int64_t size = lesser(p.plan.chunk_rows, p.plan.rows - first);
    params.first = first, params.last = first + size;
    for (int done = 0; done == 0 || done < padded_outputs; done += kWarpgroups * kSide) {
      params.first_output = done;
      params.tiles_shift = min(max(padded_outputs - done, kSide) / kSide - 1, 2);
      params.patches = done == 0 ? gradient.patches : StoredPatches{};
      sweep_chunk<F>(context, params);
    }
    if (by_filter) gradient.add(edges, first, size);
  }
  if (by_filter) gradient.store(edges, points);
}

}  // namespace

void run_sweep(const CudaContext& context, const SweepParams& p) {
  dispatch_format(p.column_values.dtype, p.plan.fused,
                  [&]<class T, class F>(T, F) { sweep<T, F>(context, p); });
}

}  // namespace torch_ops::continuous_conv::fused
