// A warp keeps the sums of 128 bytes of the patches, a line, and 64 outputs in registers, while its
// share of the rows streams past, 16 at a time. That takes as long as reading the patches.
#include "continuous_conv/cuda/fused/filter_gradient.cuh"

namespace torch_ops::continuous_conv::fused {
namespace {

constexpr int kTaskWarps = 8;  // on a multiprocessor
constexpr int kPrefetchSteps = 4;
constexpr int kOutputs = 64;
constexpr int kBlocks = kOutputs / 16;

// Of a lane's e-th line in SixteenLines.
__device__ int depth_of(int e) {
  return lane_id() % 4 * 2 + e % 2 + e / 2 * 8;
}

// A warp takes 32 outputs of every `stride`-th item.
template <class T>
__global__ void exponents_kernel(const Item* items, int64_t count, const T* values, int outputs,
                                 int64_t stride, int32_t* exponents) {
  constexpr int kTogether = 8;
  const int64_t warp = global_thread_id() / kWarp, across = ceil_div(outputs, kWarp);
  const int64_t output = warp % across * kWarp + lane_id();
  if (output >= outputs || warp / across >= stride) return;
  int most = kNoEdges;
  for (int64_t first = warp / across; first < count; first += kTogether * stride) {
    Item some[kTogether];
    T own[kTogether];
#pragma unroll
    for (int n = 0; n < kTogether; ++n) some[n] = items[lesser(first + n * stride, count - 1)];
#pragma unroll
    for (int n = 0; n < kTogether; ++n)
      own[n] = values[int64_t{max(some[n].row, 0)} * outputs + output];
#pragma unroll
    for (int n = 0; n < kTogether; ++n)
      most = max(most, exponent_of(widen(own[n])) + some[n].exponent);
  }
  if (most > __ldcg(exponents + output)) atomicMax(exponents + output, most);
}

// The rows' values as left operands, 16 outputs by 16 rows, with the patches' scales in them.
template <class T, int kParts>
struct TransposeValues {
  const Item* items;
  int64_t count;
  const T* values;
  int outputs;
  int blocks;  // of 16 outputs
  const bool* redone;
  const int32_t* exponents;
  Fragment* out;

  // The values of a row without a patch reach no result here, so a NaN among them must not either.
  __device__ float value(const Item& item, int output) const {
    if (item.exponent == kNoEdges || output >= outputs) return 0;
    const float x = scaled(widen(values[int64_t{item.row} * outputs + output]),
                           item.exponent - exponents[output] + kTop);
    return item.exponent == kBroken ? poison<float>() : redone[item.row] ? 0 : x;
  }

  __device__ void operator()(int64_t at) const {
    const auto block = static_cast<unsigned>(at / kWarp);
    const int output = block % blocks * 16 + lane_id() / 4;
    Item rows[4];  // in the order of SixteenLines
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const int64_t n = int64_t{block / blocks} * kStep + depth_of(e);
      rows[e] = n < count ? items[n] : Item{-1, kNoEdges};
    }
    Fragment a[kParts];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const Item* pair = rows + word / 2 * 2;
      const int own = output + word % 2 * 8;
      const auto parts = split<kParts>(value(pair[0], own), value(pair[1], own));
      for (int part = 0; part < kParts; ++part) a[part].at[word] = parts.at[part];
    }
    for (int part = 0; part < kParts; ++part)
      out[(int64_t{block} * kParts + part) * kWarp + lane_id()] = a[part];
  }
};

struct Product {
  StoredPatches patches;
  const Fragment* values;
  float* sums;
  int outputs;
  int output_tiles;
  int splits;
  int steps;
  int slice_panels;
  bool adds;
};

template <int kParts>
__global__ void __launch_bounds__(kTaskWarps* kWarp, 1) product_kernel(const Product p) {
  using F = Format<kParts, 4>;
  // A block's warps share the values, and blocks that share patches follow each other.
  const int line_blocks = (p.patches.panels + kTaskWarps - 1) / kTaskWarps;
  const int tile = blockIdx.x % p.output_tiles, rest = blockIdx.x / p.output_tiles;
  const int line = rest % line_blocks * kTaskWarps + threadIdx.x / kWarp,
            split = rest / line_blocks;
  if (line >= p.patches.panels) return;
  const int blocks = (p.outputs - tile * kOutputs + 15) / 16;

  // In two parts a line is half of a panel of high parts, and the same half of the low ones.
  const int in_slice = line % p.slice_panels, panel = line - in_slice + in_slice / kParts;
  const int byte = (in_slice % kParts * 8 + lane_id() / 4) * sizeof(Fragment) / kParts;
  // The last rows come first, since they are still in L2.
  const auto from_end = [&](int step) { return p.steps - 1 - step; };
  const auto panel_at = [&](int part, int step) {
    return p.patches.at(panel + part * p.slice_panels / 2, from_end(step) * kStep);
  };

  struct Operands {
    SixteenLines<F> patches;
    Fragment values[kBlocks][kParts];
  };
  const auto load = [&](int step, Operands& to) {
    if (step >= p.steps) return;

    const Fragment* values =
        p.values + (int64_t{from_end(step)} * p.output_tiles + tile) * kBlocks * kParts * kWarp +
        lane_id();
#pragma unroll
    for (int at = 0; at < 4 * kParts; ++at) {
      using Part = Pack<uint32_t, 4 / kParts>;
      const int e = at % 4, part = at / 4;
      const Part words = load_read_only(
          reinterpret_cast<const Part*>(panel_at(part, step) + swizzled(depth_of(e), byte)));
      for (int n = 0; n < 4 / kParts; ++n) to.patches.vectors[e].at[2 * part + n] = words.at[n];
    }
#pragma unroll
    for (int at = 0; at < kBlocks * kParts; ++at) {
      if (at / kParts < blocks)
        to.values[at / kParts][at % kParts] = load_read_only(values + at * kWarp);
    }
  };

  Operands operands[2];
  float sums[kBlocks][F::kVectorChannels][4] = {};
  load(split, operands[0]);
  for (int step = split; step < p.steps;) {
#pragma unroll
    for (int side = 0; side < 2; ++side, step += p.splits) {
      if (step >= p.steps) break;
      typename SixteenLines<F>::Columns b;
      operands[side].patches.take(b);
      load(step + p.splits, operands[1 - side]);
      if (const int far = step + kPrefetchSteps * p.splits; far < p.steps)
        prefetch(panel_at(in_slice % kParts, far) + 64 * lane_id());
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (block >= blocks) break;
#pragma unroll
        for (int c = 0; c < F::kVectorChannels; ++c)
          add_product(sums[block][c], operands[side].values[block], b[c]);
      }
    }
  }

  using Quad = Pack<float, 4>;
  const int64_t task = (int64_t{split} * p.output_tiles + tile) * p.patches.panels + line;
  Quad* out = reinterpret_cast<Quad*>(p.sums) + task * kBlocks * F::kVectorChannels * kWarp;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    if (block >= blocks) break;
    Quad* first = out + block * F::kVectorChannels * kWarp + lane_id();
    Quad before[F::kVectorChannels] = {};
#pragma unroll
    for (int c = 0; c < F::kVectorChannels && p.adds; ++c) before[c] = first[c * kWarp];
#pragma unroll
    for (int c = 0; c < F::kVectorChannels; ++c) {
      for (int i = 0; i < 4; ++i) before[c].at[i] += sums[block][c][i];
      first[c * kWarp] = before[c];
    }
  }
}

// A thread adds up the splits of one number, and finds its place in the filter.
template <class T, class F>
struct StoreSums {
  const float* sums;
  int splits;
  int64_t count;  // of a split
  int lines, tiles, cells;
  int64_t channels, outputs;
  const int32_t* channel_exponents;
  const int32_t* output_exponents;
  FilterView<void*> out;

  __device__ void operator()(int64_t at) const {
    constexpr int kValues = Format<F::kParts, 4>::kVectorChannels;
    const int i = at % 4, lane = at / 4 % kWarp, value = at / (4 * kWarp) % kValues;
    const auto block = static_cast<unsigned>(at / (4 * kWarp * kValues));
    const int line = block / kBlocks % lines, slice = line / SliceLayout<F>::kPanels;
    const int output =
        block / kBlocks / lines * kOutputs + block % kBlocks * 16 + i / 2 * 8 + lane / 4;
    const Element element = SliceLayout<F>::element(
        (line % SliceLayout<F>::kPanels * 8 + lane % 4 * 2 + i % 2) * kValues + value);
    const int cell = slice % tiles * kTileCells + element.cell;
    const int channel = slice / tiles * F::kGroupChannels + element.channel;
    if (cell >= cells || channel >= channels || output >= outputs) return;
    double sum = 0;
#pragma unroll 8
    for (int split = 0; split < splits; ++split) sum += sums[split * count + at];
    out.at<T>(cell, channel, output) = T(scaled(
        static_cast<float>(sum), channel_exponents[channel] + output_exponents[output] - 2 * kTop));
  }
};

}  // namespace

FilterGradient::FilterGradient(const CudaContext& context, const SweepParams& p, int slices)
    : context_(context),
      p_(p),
      steps_(ceil_div(p.plan.chunk_rows, p.plan.fused.block_rows) * p.plan.fused.block_rows /
             kStep),
      output_tiles_(static_cast<int>(ceil_div(p.outputs, kOutputs))) {
  patches.panels = slices * 4 * p.plan.fused.words;
  patches.block_rows = p.plan.fused.block_rows;
  patches.inverse_rows = 1.0F / patches.block_rows;
  const int64_t blocks = ceil_div(patches.panels, kTaskWarps) * output_tiles_;
  splits_ = greater<int64_t>(1, lesser(context.chip.multiprocessors / blocks, steps_ / 8));
}

void FilterGradient::find_exponents(const MappedEdges& m) const {
  const int64_t across = ceil_div(p_.outputs, kWarp);
  const int64_t stride =
      lesser(ceil_div(m.count, 16), ceil_div(48 * context_.chip.multiprocessors, across));
  dispatch<Half, BFloat16, float>(p_.column_values.dtype, [&]<class T>(T) {
    launch(context_, exponents_kernel<T>, {ceil_div(stride * across, 8), 8 * kWarp}, m.items,
           m.count, static_cast<const T*>(p_.row_values), p_.outputs, stride, exponents);
  });
}

void FilterGradient::add(const MappedEdges& m, int64_t first, int64_t size) const {
  const auto steps = static_cast<int>(ceil_div(size, kStep));
  const auto outputs = static_cast<int>(p_.outputs);
  dispatch_format(p_.column_values.dtype, p_.plan.fused, [&]<class T, class F>(T, F) {
    for_each(context_, int64_t{steps} * output_tiles_ * kBlocks * kWarp,
             TransposeValues<T, F::kParts>{m.items + first, size,
                                           static_cast<const T*>(p_.row_values), outputs,
                                           output_tiles_ * kBlocks, p_.redone, exponents, values_});
    launch(context_, product_kernel<F::kParts>,
           {ceil_div(patches.panels, kTaskWarps) * output_tiles_ * splits_, kTaskWarps * kWarp},
           Product{patches, values_, sums_, outputs, output_tiles_, splits_, steps,
                   SliceLayout<F>::kPanels, first > 0});
  });
}

void FilterGradient::store(const MappedEdges& m, const ScaledPoints& points) const {
  const int64_t count = int64_t{output_tiles_} * patches.panels * task_sums();
  dispatch_format(p_.column_values.dtype, p_.plan.fused, [&]<class T, class F>(T, F) {
    for_each(context_, count,
             StoreSums<T, F>{sums_, splits_, count, patches.panels, m.tiling.tiles,
                             p_.geometry.cells(), p_.column_values.channels, p_.outputs,
                             points.channel_exponents, exponents, p_.filter_result});
  });
}

}  // namespace torch_ops::continuous_conv::fused
