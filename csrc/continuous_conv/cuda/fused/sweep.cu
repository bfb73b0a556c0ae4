// A sweep whose patches stay on the multiprocessor.
//
// A block takes up to 48 rows at a time. Most of its warps make their patches, a slice at a time,
// in one of two buffers: see patches.cuh. Meanwhile one warpgroup for each tile of 64 outputs, up
// to three, multiplies the other buffer by the filter.
#include "common/cuda/handover.cuh"
#include "continuous_conv/cuda/fused/filter_gradient.cuh"
#include "continuous_conv/cuda/fused/product.cuh"

namespace torch_ops::continuous_conv::fused {
namespace {

constexpr int kRows = kFusedSweepRows;
constexpr int kMostWarps = 20;
constexpr int kMostTiles = 3;
using Totals = Sums<kRows>;

// The output that a product has in one of its lines. A lane so has two adjacent ones.
__device__ int output_of(int line) {
  return line / 16 * 16 + line % 8 * 2 + line % 16 / 8;
}
__device__ int line_of(int output) {
  return output / 16 * 16 + output % 16 / 2 + output % 2 * 8;
}

struct ScaledFilter {
  FilterBatch* batches;  // [output tiles, groups, tiles], then one for each panel of a slice
  // [padded outputs]: entry = scaled entry x 2^(this - channel's exponent - kTop)
  int32_t* exponents;
  int32_t* greatest;  // of those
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
    if (threadIdx.x == 0) out.exponents[output] = top, atomicMax(out.greatest, top);

    FilterBatch* batches = out.batches + int64_t{output / kSide} * slices * Layout::kPanels;
    const auto value = [&](int at) {
      const Entry e = entry(at, output);
      return scaled(e.value, e.channel_exponent - top + kTop);
    };
#pragma unroll 4
    for (int at = 2 * threadIdx.x; at < depth; at += 2 * kJobThreads) {
      batches[at / kBatchDepth<F::kParts>].put(line_of(output % kSide), at % kBatchDepth<F::kParts>,
                                               split<F::kParts>(value(at), value(at + 1)));
    }
  }
};

struct Params {
  MappedEdges edges;
  ScaledPoints points;
  ScaledFilter filter;
  PointRows<void*> out;  // its data may be null
  bool* redone;
  Visits visits;
  int first_tile, tiles;  // of outputs
  StoredPatches patches;
};

template <class F>
struct Buffers {
  char* shared;
  int panel;  // its bytes

  __device__ char* of(uint32_t n) const { return shared + n % 2 * SliceLayout<F>::kPanels * panel; }
  __device__ Handover& handover() const {
    return *reinterpret_cast<Handover*>(shared + 2 * SliceLayout<F>::kPanels * panel);
  }
};

template <class F, class Weights>
__device__ void make_slices(const Params& p, Buffers<F> buffers, int warp) {
  using Layout = SliceLayout<F>;
  constexpr int kPairs = Layout::kPieceValues / 2;
  using Piece = Pack<uint32_t, kPairs>;
  SliceMaker<F, Weights> maker(p.edges, p.points, p.visits, warp);
  const unsigned byte = lane_id() * sizeof(Piece);
  const int count = p.visits.turns() * p.visits.slices;
#pragma unroll 1
  for (int n = 0; n < count; ++n) {
#pragma unroll 1
    for (int slot = warp; slot < p.visits.block_rows; slot += p.visits.stride) {
      const Slice<F> slice = maker.next();
      Piece pieces[F::kParts * Layout::kPieces];
#pragma unroll
      for (int at = 0; at < Layout::kPieces * kPairs; ++at) {
        const auto parts = slice.pair(at);
        for (int part = 0; part < F::kParts; ++part)
          pieces[part * Layout::kPieces + at / kPairs].at[at % kPairs] = parts.at[part];
      }
      if (slot == warp) buffers.handover().wait_until_empty(n);
      char* own =
          buffers.of(n) + byte / kLineBytes * buffers.panel + swizzled(slot, byte % kLineBytes);
#pragma unroll
      for (int at = 0; at < F::kParts * Layout::kPieces; ++at)
        *reinterpret_cast<Piece*>(own + at * kPairs * buffers.panel) = pieces[at];
    }
    buffers.handover().hand_over(n);
  }
}

// The first warpgroup copies a slice to the stored patches, a few panels at a time where it can,
// since loads queue behind them. finish_copy lets go of the buffer.
template <class F>
__device__ void copy_panels(const Params& p, const char* buffer, int panel_bytes, int top,
                            int slice, int first, int count) {
  constexpr int kPanels = SliceLayout<F>::kPanels;
  const int bytes = p.visits.block_rows * kLineBytes;
#pragma unroll 1
  for (int panel = first + __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); panel < first + count;
       panel += 4) {
    char* to = p.patches.at(slice * kPanels + panel, top - p.visits.first);
    const char* from = buffer + panel * panel_bytes;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    // Small problems gain nothing from TMA, and without it initcheck can follow them.
    if (p.visits.block_rows > kStep) {
      if (lane_id() == 0) tma_store_streaming(to, from, bytes);
      continue;
    }
#pragma unroll 1
#else
#pragma unroll 4
#endif
    for (int at = lane_id(); at < bytes / sizeof(uint4); at += kWarp)
      __stcs(reinterpret_cast<uint4*>(to) + at, reinterpret_cast<const uint4*>(from)[at]);
  }
}

__device__ void finish_copy() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  ptx::cp_async_bulk_commit_group();
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
#endif
}

// What float16 could not hold of the operands is below a known level. A row is left to
// add_long_rows unless one of its results stands clear of that.
template <class T, int kParts>
__device__ void store_rows(const Params& p, int top, int tile, const Totals& totals) {
  // Scaled results are below 2^30, and their errors near 2^-2, or 2^-7 in two parts.
  constexpr float kTrusted = kParts == 1 ? 0x1p9F : 0x1p12F;
  constexpr int kCount = kRows / 4;
  const int output = tile * kSide + output_of(Totals::line(0));
  const auto outputs = static_cast<int>(p.out.channels);
  const int2 exponents = *reinterpret_cast<const int2*>(p.filter.exponents + output);
  const int count = output < outputs ? min(p.visits.block_rows, p.visits.last - top) : 0;
  const Item* items = p.edges.items + top + Totals::row(0, 0);
  int2 rows[kCount];
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    rows[n] = {-1, 0};
    load_if(Totals::row(n / 2, n % 2) < count,
            reinterpret_cast<const int2*>(items + n / 2 * 8 + n % 2), rows[n]);
  }
  T* out = static_cast<T*>(p.out.data) + output;
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    const auto [row, exponent] = rows[n];
    const float* sums = totals.at + n / 2 * 4 + n % 2;
    // map_edges keeps a row's exponent within 101 of zero.
    const float scale =
        exponent == kBroken ? poison<float>() : power_of_two(max(exponent - 2 * kTop, -127));
    const Pack<T, 2> two{T(scaled(sums[0] * scale, exponents.x)),
                         T(scaled(sums[2] * scale, exponents.y))};
    T* at = out + int64_t{row} * outputs;
    if (row >= 0 && exponent != kNoEdges && !(fabsf(sums[0]) + fabsf(sums[2]) < kTrusted))
      p.redone[row] = false;
    if (row >= 0 && outputs % 2 == 0) *reinterpret_cast<Pack<T, 2>*>(at) = two;
    if (row >= 0 && outputs % 2 != 0) at[0] = two.at[0];
    if (row >= 0 && outputs % 2 != 0 && output + 1 < outputs) at[1] = two.at[1];
  }
}

// A small basis leaves the first warpgroup idle, and the others waiting for memory. So it brings
// the basis of a block's next rows into L2: that of their first 64 edges.
__device__ void prefetch_basis(const Params& p, int top) {
  const MappedEdges& m = p.edges;
  const int rows = min(p.visits.block_rows, p.visits.last - top);
  for (int row = threadIdx.x / 8; row < rows; row += kWarpgroup / 8) {
    const uint32_t* starts = m.starts_of(top + row);
    const uint32_t first = starts[0] + threadIdx.x % 8, end = starts[m.tiling.keys];
    uint2 records[8];
#pragma unroll
    for (int n = 0; n < 8; ++n)
      records[n] = load_read_only(m.record<1>(first + 8 * n < end ? first + 8 * n : m.none));
#pragma unroll
    for (const uint2 record : records) {
      if (record.x != m.none) m.prefetch_basis(record.x);
    }
  }
  __syncwarp();
}

template <class F, int kTogether, bool kHasBasis = false>
__device__ void use_slices(const Params& p, Buffers<F> buffers, int warpgroup) {
  constexpr int kPanels = SliceLayout<F>::kPanels;
  const Visits& v = p.visits;
  const int tile = p.first_tile + warpgroup;

  const bool copies = p.patches.bytes != nullptr && warpgroup == 0;
  uint32_t n = 0;
#pragma unroll 1
  for (int top = v.top(0); top < v.last; top += gridDim.x * v.block_rows) {
    if (kHasBasis && warpgroup == 0 && p.edges.tiling.tiles <= 2)
      prefetch_basis(p, top + gridDim.x * v.block_rows);
    Totals totals{};
#pragma unroll 1
    for (int slice = 0; slice < v.slices; ++slice, ++n) {
      const auto wait = [&] {
        buffers.handover().wait_until_filled(n);
        publish_panels();
        if (copies && (kTogether == 1 || p.out.data == nullptr))
          copy_panels<F>(p, buffers.of(n), buffers.panel, top, slice, 0, kPanels);
        __syncwarp();
      };
      const auto use = [&](unsigned first, const Fragment(&a)[kTogether][4]) {
        if (kTogether > 1 && copies)
          copy_panels<F>(p, buffers.of(n), buffers.panel, top, slice, first, kTogether);
        Totals own;  // as in add_product
        Totals& sums = F::kParts == 1 ? totals : own;
#pragma unroll
        for (int b = 0; b < kTogether; ++b) {
          const unsigned batch = first + b;
          const uint32_t high = shared_address(buffers.of(n)) + batch / F::kParts * buffers.panel +
                                batch % F::kParts * (kLineBytes / 2);
          sums.multiply<F::kParts>(a[b], high, high + kPanels / 2 * buffers.panel, v.block_rows,
                                   F::kParts == 1 || b > 0);
        }
        sums.finish();
        for (int at = 0; at < kRows / 2 && F::kParts == 2; ++at) totals.at[at] += own.at[at];
      };
      const FilterBatch* batches = p.filter.batches + (int64_t{tile} * v.slices + slice) * kPanels;
      if (p.out.data == nullptr) {
        wait();
      } else if constexpr (kTogether > 1) {
        stream_filter<kTogether>(batches, kPanels, wait, use);
      } else {
        stream_filter_unrolled<kPanels>(batches, wait, use);
      }
      if (copies) finish_copy();
      buffers.handover().hand_back(n);
    }
    if (p.out.data == nullptr) continue;
    if (F::kParts == 2 || p.out.dtype == DType::Float) {
      store_rows<float, F::kParts>(p, top, tile, totals);
    } else if (p.out.dtype == DType::Half) {
      store_rows<Half, 1>(p, top, tile, totals);
    } else {
      store_rows<BFloat16, 1>(p, top, tile, totals);
    }
    __syncwarp();
  }
}

template <class F, class Weights>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    sweep_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char shared[];
  const Buffers<F> buffers{shared, panel_bytes<kRows>(p.visits.block_rows)};
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  buffers.handover().start(p.visits.stride, 4 * p.tiles);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // A lone warpgroup needs more of the filter in flight, and takes registers for it from the
  // others.
  constexpr bool kShifts = F::kWords == 4 && !Weights::kIsLate;
  if (kShifts && p.tiles == 1 && warp < 4) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 128;");
    return use_slices<F, 2>(p, buffers, 0);
  }
#endif
  if (warp < 4 * p.tiles)
    return use_slices<F, 1, std::is_same_v<Weights, BasisWeights<F::kParts>>>(p, buffers, warp / 4);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (kShifts) asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
#endif
  make_slices<F, Weights>(p, buffers, warp - 4 * p.tiles);
}

template <class F>
void sweep_chunk(const CudaContext& context, const Geometry& g, Params p) {
  Visits& v = p.visits;
  for (v.stride = kMostWarps - 4 * p.tiles; v.block_rows % v.stride != 0;) v.stride -= 4;
  v.rows = v.block_rows / v.stride;
  const Grid grid{
      lesser<int64_t>(ceil_div(v.last - v.first, v.block_rows), context.chip.multiprocessors),
      (v.stride + 4 * p.tiles) * kWarp,
      2 * SliceLayout<F>::kPanels * panel_bytes(context.chip, kRows, v.block_rows) +
          sizeof(Handover)};
  constexpr int kParts = F::kParts;
  const bool has_whole_lines = p.edges.tiling.size[0] % kLaneCells == 0;
  launch(context,
         g.has_basis       ? sweep_kernel<F, BasisWeights<kParts>>
         : g.motions > 0   ? (has_whole_lines ? sweep_kernel<F, MovingWeights<kParts, true>>
                                              : sweep_kernel<F, MovingWeights<kParts, false>>)
         : has_whole_lines ? sweep_kernel<F, GridWeights<kParts, true>>
                           : sweep_kernel<F, GridWeights<kParts, false>>,
         grid, p);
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
    edges.lay_out(place, F::kParts, g.motions > 0);
    place(filter.batches, int64_t{padded_outputs / kSide} * slices * SliceLayout<F>::kPanels);
    place(filter.exponents, padded_outputs);
    place(filter.greatest, 1 + outputs);
    place(placed, 1);
    if (plan.lists_rows) place(listed, p.plan.rows);
    if (by_filter) gradient.lay_out(place);
  });

  gradient.exponents = filter.greatest + 1;
  if (plan.lists_rows) list_rows(context, p, listed);
  sample_channels(context, points, nullptr, {placed, filter.greatest, 1 + outputs});
  launch_together(context,
                  ScaleFilter<T, F>{
                      p.filters, g.cells(), static_cast<int>(p.column_values.channels), outputs,
                      edges.tiling.tiles, slices, points.channel_exponents, filter, padded_outputs},
                  ScalePoints<T, F>{points});
  map_edges(context, {g, plan.lists_rows ? listed : p.order, F::kParts, F::kWords, points, edges,
                      placed, p.redone, by_filter, filter.greatest, 0});
  if (by_filter) gradient.find_exponents(edges);

  Params params{edges,    points,
                filter,   {p.column_values.dtype, outputs, p.row_result},
                p.redone, {.block_rows = plan.block_rows, .slices = slices}};
  const int tiles = max(padded_outputs / kSide, 1);
  const auto together = static_cast<int>(ceil_div(tiles, ceil_div(tiles, kMostTiles)));
  for (int64_t first = 0; first < p.plan.rows; first += p.plan.chunk_rows) {
    const int64_t size = lesser(p.plan.chunk_rows, p.plan.rows - first);
    params.visits.first = first, params.visits.last = first + size;
    for (int tile = 0; tile < tiles; tile += together) {
      params.first_tile = tile, params.tiles = min(together, tiles - tile);
      params.patches = tile == 0 ? gradient.patches : StoredPatches{};
      sweep_chunk<F>(context, g, params);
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
