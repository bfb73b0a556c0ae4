// The edges' gradients: the sweep's two products in reverse.
//
// A block takes up to 64 items. For each slice its warpgroups multiply the filter by the rows'
// gradients, which gives that slice of each patch's gradient in shared memory. Then a warp
// multiplies its rows' slices by their edges' features, interpolates among the tile's cells, and
// adds the value and the three slopes to each edge's sums. A last kernel applies the chain rule.
#include "continuous_conv/cuda/fused/mapped.cuh"
#include "continuous_conv/cuda/fused/product.cuh"
#include "continuous_conv/edge_gradient.h"

namespace torch_ops::continuous_conv::fused {
namespace {

constexpr int kRows = kFusedGradientRows;
constexpr int kWarps = 16;  // warp w has rows w, w + 16, ...
constexpr int kWarpgroups = kWarps / 4;
constexpr int kThreads = kWarps * kWarp;
static_assert(kThreads == 8 * kRows);
constexpr int kPassPanels = 4;  // of the gradients in shared memory; more outputs take more passes
constexpr int kLine = 4;        // a lane's cells, which lie along x
using Quad = Pack<float, 4>;

// A row's slice is the right operand of mma.sync, with the channels as its depth. Each part has a
// Fragment for every step of depth and lane: two words for each of two blocks of eight cells.
template <class F>
struct SliceLayout {
  static constexpr int kSteps = F::kWords / F::kParts;
  static constexpr int kPartBytes = kSteps * kWarp * sizeof(Fragment);
  static constexpr int kRowBytes = F::kParts * kPartBytes + 16;  // staggered over the banks

  // The product gives a word from the filter's lines l and l + 8, so a slice has this many products
  // for each warpgroup.
  static constexpr int kProducts = kSteps;
  __device__ static int word(int product, int line) {
    return 32 * product + line / 16 * 8 + line % 8;
  }

  __device__ static int cell(int word) {
    const int group = word / 4 % kWarp / 4;
    return group / 2 * 4 + word % 4 / 2 * 2 + group % 2;
  }
  // Of the low half.
  __device__ static int channel(int word) {
    return (word / 4 % 4 + word % 2 * 4) * F::kVectorChannels + word / (4 * kWarp) * 2;
  }
};

struct Params {
  EdgeGradientParams given;
  FilterView<const void*> filters;
  ScaledPoints features;
  ScaledPoints grads;
  MappedEdges edges;
  // [groups, tiles, products of a slice, groups of outputs], with each pass's part contiguous.
  FilterBatch* batches;
  int32_t* filter_exponent;  // the greatest of an entry, its channel and its output together
  Quad* sums;                // [edges], in each item's own order: the value and the slopes
  Quad* mixed;               // likewise, under a motion
  Visits visits;
  int pass_bits;  // log2 of a pass's outputs, rounded up

  // The filter's scale keeps a patch's gradient below 2^15; in two parts, once divided by this.
  __device__ float patch_scale() const { return scaled(1, -(kTop + 1) - pass_bits); }
  template <class F>
  __device__ int filter_top() const {
    return F::kParts == 1 ? kTop - 1 - F::kFeatureTop - pass_bits : kTop;
  }
  // gradient = scaled sum x 2^(point's exponent + row's exponent + this)
  template <class F>
  __device__ int sums_exponent() const {
    return *filter_exponent - F::kFeatureTop - (kTop - 1) + pass_bits;
  }
};

template <class T>
struct FindFilterExponent {
  FilterView<const void*> filters;
  int64_t count;
  unsigned channels, outputs;
  const int32_t* channel_exponents;
  const int32_t* output_exponents;
  int32_t* exponent;

  TORCH_OPS_HD int64_t blocks() const { return ceil_div(count, 8 * kJobThreads); }

  __device__ void operator()(int64_t block) const {
    int top = kNothing;
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const auto at =
          static_cast<unsigned>(lesser((8 * block + n) * kJobThreads + threadIdx.x, count - 1));
      const unsigned line = at / outputs, channel = line % channels, output = at % outputs;
      top = max(top, exponent_of(widen(filters.at<const T>(line / channels, channel, output))) +
                         channel_exponents[channel] + output_exponents[output]);
    }
    top = block::reduce(top, cg::greater<int>());
    if (threadIdx.x == 0) atomicMax(exponent, top);
  }
};

// A thread takes two adjacent outputs of one line of a batch.
template <class T, class F>
__global__ void scale_filter_kernel(const __grid_constant__ Params p, int64_t count) {
  using Layout = SliceLayout<F>;
  constexpr int kDepth = kBatchDepth<F::kParts>;
  const int64_t at = global_thread_id();
  if (at >= count) return;
  const int depth = at % (kDepth / 2) * 2, line = at / (kDepth / 2) % kSide;
  const auto batch = static_cast<unsigned>(at / (kDepth / 2 * kSide));
  const int panels = p.grads.groups, panel = batch % panels, tiles = p.edges.tiling.tiles;
  const int products = p.features.groups * tiles * kWarpgroups * Layout::kProducts;
  const int product = batch / panels, slice = product / (kWarpgroups * Layout::kProducts);

  const int word = Layout::word(product % (kWarpgroups * Layout::kProducts), line);
  const Vector<int> place =
      p.edges.tiling.place_of(slice % tiles * kTileCells + Layout::cell(word));
  const int channel = slice / tiles * F::kGroupChannels + Layout::channel(word) + line % 16 / 8;
  const int* size = p.given.geometry.size;
  const auto value = [&](int output) {
    if (place.x >= size[0] || place.z >= size[2] || channel >= p.features.source.channels ||
        output >= p.grads.source.channels)
      return 0.0F;
    const int cell = (place.z * size[1] + place.y) * size[0] + place.x;
    return scaled(widen(p.filters.at<const T>(cell, channel, output)),
                  p.features.channel_exponents[channel] + p.grads.channel_exponents[output] -
                      *p.filter_exponent + p.filter_top<F>());
  };
  const int before = panel / kPassPanels * kPassPanels;
  p.batches[int64_t{before} * products + int64_t{product} * min(panels - before, kPassPanels) +
            panel - before]
      .put(line, depth,
           split<F::kParts>(value(panel * kDepth + depth), value(panel * kDepth + depth + 1)));
}

// Eight lanes copy a row's line. In two parts, its high parts go to the first half.
template <int kParts>
__device__ void load_gradients(const Params& p, int32_t row, int first, int count, char* panels) {
  const int slot = threadIdx.x / 8, vector = threadIdx.x % 8;
  if (__any_sync(kAllLanes, slot >= p.visits.block_rows)) return;
  const uint32_t at = first_vector(row < 0 ? p.grads.count : row, 4) ^ vector;
#pragma unroll 1
  for (int n = 0; n < count; ++n, panels += panel_bytes<kRows>(p.visits.block_rows)) {
    const Fragment words = p.grads.group<Format<kParts, 4>>(first + n)[at];
    if constexpr (kParts == 1) {
      *reinterpret_cast<Fragment*>(panels + swizzled(slot, 16 * vector)) = words;
    } else {
      for (int part = 0; part < 2; ++part)
        *reinterpret_cast<uint2*>(panels + swizzled(slot, 64 * part + 8 * vector)) = {
            words.at[2 * part], words.at[2 * part + 1]};
    }
  }
}

template <class F>
__device__ void make_slices(const Params& p, const FilterBatch* batches, const char* panels,
                            int count, int warpgroup, char* slices) {
  using Layout = SliceLayout<F>;
  int product = warpgroup * Layout::kProducts, panel = 0;
  Sums<kRows> sums;
  const auto use = [&](int /*n*/, const Fragment(&a)[1][4]) {
    const uint32_t high = shared_address(panels) + panel * panel_bytes<kRows>(p.visits.block_rows);
    sums.multiply<F::kParts>(a[0], high, high + kLineBytes / 2, p.visits.block_rows, panel > 0);
    sums.finish();
    if (++panel < count) return;
    char* own =
        slices + 4 * Layout::word(product, sums.line(0)) + sums.row(0, 0) * Layout::kRowBytes;
    const float scale = F::kParts == 1 ? 1 : p.patch_scale();
#pragma unroll
    for (int at = 0; at < 16; ++at) {
      const int j = at / 2, c = at % 2;
      if (at % 4 == 0 && at > 0 && 8 * j >= p.visits.block_rows) break;
      const auto parts =
          split<F::kParts>(scale * sums.at[4 * j + c], scale * sums.at[4 * j + 2 + c]);
      for (int part = 0; part < F::kParts; ++part)
        *reinterpret_cast<uint32_t*>(own + (8 * j + c) * Layout::kRowBytes +
                                     part * Layout::kPartBytes) = parts.at[part];
    }
    ++product, panel = 0;
  };
  stream_filter<1>(
      batches + product * count, Layout::kProducts * count, [] { __syncthreads(); }, use);
}

// What four cells along x add to an edge's value and slopes, or to its mixed derivatives.
template <bool kMixed>
__device__ Quad interpolate_line(const Tap (&taps)[3], const float (&products)[kLine]) {
  const auto& [x, y, z] = taps;
  float lower = x.is_lower(0) * products[0], upper = x.is_lower(-1) * products[0];
#pragma unroll
  for (int c = 1; c < kLine; ++c)
    lower += x.is_lower(c) * products[c], upper += x.is_lower(c - 1) * products[c];
  const float slope = upper - lower, value = lower + x.fraction * slope;
  if constexpr (kMixed)
    return {value * y.slope() * z.slope(), slope * y.weight() * z.slope(),
            slope * y.slope() * z.weight(), 0};
  const float across = y.weight() * z.weight();
  return {value * across, slope * across, value * z.weight() * y.slope(),
          value * y.weight() * z.slope()};
}

__device__ void add_pair(float* to, float first, float second) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float2*>(to), {first, second});
#else
  atomicAdd(to, first), atomicAdd(to + 1, second);
#endif
}

// Edges `group` and `group + 8` of a step. Two adjacent ones are read together, so they come from
// quarters that are apart.
__device__ uint2 edges_of(const MappedEdges& m, const Step& step) {
  const int group = lane_id() / 4, quarter = group % 2 * 2 + group / 2 % 2;
  return {step.edge(m, quarter, group / 4), step.edge(m, quarter, group / 4 + 2)};
}

__device__ uint2 vectors_of(const MappedEdges& m, uint2 edges) {
  return {load_read_only(m.vectors + edges.x), load_read_only(m.vectors + edges.y)};
}

// With lane = 4 group + member, a lane has edges `group` and `group + 8` of a step. It supplies
// their vectors `member` and `member + 4`, and receives their products with cells 4 member to
// 4 member + 3. Only this warp adds to an edge's sums, and a barrier lies between its additions, so
// their order is fixed.
template <class F, int kMotions>
__device__ void add_edges(const Params& p, const typename F::Words* lines, int tile,
                          const Ranges& ranges, Step& later, uint2& vectors, uint32_t own_start,
                          const char* slices) {
  using Layout = SliceLayout<F>;
  const MappedEdges& m = p.edges;
  const int member = lane_id() % 4, rows = p.visits.block_rows / kWarps;
  typename F::Words features[2][2];
  Record<F::kParts> coming[2];
  const int first_visit = later.visit;
  uint2 edges = edges_of(m, later);
  int visit_now = 0, visit_next = first_visit;
  bool has_coming = false;
  const auto advance = [&] {
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const uint32_t first = e == 0 ? vectors.x : vectors.y;
      for (int half = 0; half < 2; ++half)
        features[e][half] = load_read_only(lines + (first ^ (member + 4 * half)));
      coming[e] = load_read_only(m.record<F::kParts>(e == 0 ? edges.x : edges.y));
    }
    has_coming = (member % 2 == 0 ? edges.x : edges.y) != m.none;
    edges = edges_of(m, later);
    vectors = vectors_of(m, edges);
    visit_now = visit_next, visit_next = later.visit;
    if (later.visit < first_visit + rows) later = later.next(ranges);
  };
  later = later.next(ranges);
  advance();
  const Vector<float> centre =
      m.tiling.centre_of(tile * kTileCells + kLine * member, m.origin<F::kParts>());
  __syncthreads();

#pragma unroll 1
  for (int row = 0; row < rows; ++row, slices += kWarps * Layout::kRowBytes) {
    Fragment slice[F::kParts][Layout::kSteps];
#pragma unroll
    for (int at = 0; at < F::kWords; ++at)
      slice[at / Layout::kSteps][at % Layout::kSteps] =
          reinterpret_cast<const Fragment*>(slices)[at * kWarp + lane_id()];
    const uint32_t start = __shfl_sync(kAllLanes, own_start, row);
    do {
      float products[2][4] = {};  // by block of cells
#pragma unroll
      for (int at = 0; at < 2 * Layout::kSteps; ++at) {
        const int step = at / 2, block = at % 2;
        Fragment a[F::kParts];
        uint32_t b[F::kParts][2];
#pragma unroll
        for (int part = 0; part < F::kParts; ++part) {
          for (int n = 0; n < 4; ++n)
            a[part].at[n] = features[n % 2][n / 2].at[part * Layout::kSteps + step];
          for (int n = 0; n < 2; ++n) b[part][n] = slice[part][step].at[2 * block + n];
        }
        add_product(products[block], a, b);
      }
      const Vector<float> at[2] = {m.coordinates(coming[0]), m.coordinates(coming[1])};
      Tap taps[2][3];
      for (int n = 0; n < 6; ++n) taps[n / 3][n % 3] = {at[n / 3][n % 3], centre[n % 3]};
      const int numbers[2] = {m.number(coming[0]), m.number(coming[1])};
      int to = (member % 2 == 0 ? numbers[0] : numbers[1]) | -int{!has_coming};
      asm volatile("" : "+r"(to));
      visit_now = visit_next;
      if (visit_next < first_visit + rows) advance();

      const auto add_terms = [&]<bool kMixed>(std::bool_constant<kMixed>, Quad* sums) {
        Quad terms[2];
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          terms[e] =
              interpolate_line<kMixed>(taps[e], {products[0][2 * e], products[0][2 * e + 1],
                                                 products[1][2 * e], products[1][2 * e + 1]});
        }
        // Each of an edge's four lanes hands on half of what it has, twice.
        const auto exchange = [&](float first, float second, int bit) {
          const bool keeps_second = (member & bit) != 0;
          return (keeps_second ? second : first) +
                 __shfl_xor_sync(kAllLanes, keeps_second ? first : second, bit);
        };
        Quad total;
        for (int n = 0; n < 4; ++n) total.at[n] = exchange(terms[0].at[n], terms[1].at[n], 1);
        const float first = exchange(total.at[0], total.at[2], 2);
        const float second = exchange(total.at[1], total.at[3], 2);
        if (to >= 0) add_pair(sums[start + to].at + (member & 2), first, second);
      };
      add_terms(std::false_type{}, p.sums);
      if constexpr (kMotions > 0) add_terms(std::true_type{}, p.mixed);
    } while (visit_now == first_visit + row);
  }
}

template <class F, int kMotions>
__global__ void __launch_bounds__(kThreads, 1) edge_sums_kernel(const __grid_constant__ Params p) {
  using Layout = SliceLayout<F>;
  extern __shared__ __align__(1024) char panels[];
  char* slices =
      panels + min(p.grads.groups, kPassPanels) * panel_bytes<kRows>(p.visits.block_rows);
  const MappedEdges& m = p.edges;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const auto start_of = [&](int top, int slot) {
    const bool exists = slot < p.visits.block_rows && top + slot < m.count;
    return exists ? *m.starts_of(top + slot) : 0;
  };

  Ranges ranges;
  const auto slide = [&](int visit) { ranges.slide<F>(m, p.visits, warp, visit); };
  slide(0);
  Step later{.visit = -1};
  later = later.next(ranges);
  uint2 vectors = vectors_of(m, edges_of(m, later));
  for (int top = p.visits.top(0); top < m.count; top += gridDim.x * p.visits.block_rows) {
    const int slot = threadIdx.x / 8;
    const Item item =
        slot < p.visits.block_rows && top + slot < m.count ? m.items[top + slot] : Item{-1};
    const uint32_t start = start_of(top, slot);
    const uint32_t own_start = start_of(top, warp + kWarps * lane_id());
#pragma unroll 1
    for (int e = threadIdx.x % 8; __any_sync(kAllLanes, e < item.size); e += 8) {
      if (e < item.size) p.sums[start + e] = {};
      if (e < item.size && kMotions > 0) p.mixed[start + e] = {};
    }
    if (!__any_sync(kAllLanes, __syncthreads_or(item.size > 0))) {
      const int visit = later.visit + p.visits.slices * p.visits.rows;
      slide(visit);
      later = Step::first(ranges(visit), visit);
      vectors = vectors_of(m, edges_of(m, later));
      continue;
    }

    const FilterBatch* batches = p.batches;
    for (int first = 0; first < p.grads.groups; first += kPassPanels) {
      const int count = min(p.grads.groups - first, kPassPanels);
      load_gradients<F::kParts>(p, item.row, first, count, panels);
      publish_panels();
      for (int group = 0; group < p.features.groups; ++group) {
        for (int tile = 0; tile < m.tiling.tiles; ++tile) {
          slide(later.visit);
          make_slices<F>(p, batches, panels, count, warp / 4, slices);
          batches += kWarpgroups * Layout::kProducts * count;
          add_edges<F, kMotions>(p, p.features.group<F>(group), tile, ranges, later, vectors,
                                 own_start, slices + warp * Layout::kRowBytes);
        }
      }
    }
  }
}

// One cell's gradient times an edge's features, in float64, by the whole warp.
template <class T>
__device__ __noinline__ float exact_product(const Params& p, int64_t row, int64_t column,
                                            int cell) {
  const int64_t channels = p.features.source.channels, outputs = p.grads.source.channels;
  const T* features = static_cast<const T*>(p.features.source.data) + column * channels;
  double sum = 0;
  for (int64_t output = lane_id(); output < outputs; output += kWarp) {
    double part = 0;
#pragma unroll 16
    for (int64_t c = 0; c < channels; ++c)
      part +=
          static_cast<double>(widen(p.filters.at<const T>(cell, c, output))) * widen(features[c]);
    sum += part * widen(static_cast<const T*>(p.grads.source.data)[row * outputs + output]);
  }
  return static_cast<float>(sum_lanes(sum, kWarp));
}

template <int kMotions>
__device__ __noinline__ void redo_exactly(const Params& p, Item item) {
  for (int64_t k = item.begin; k < item.begin + item.size; ++k) {
    const auto exactly = [&](const Edge<float>& edge, const Vector<float>& t) {
      return interpolate(Corners<float>(p.given.geometry, t), [&](int cell) {
        const DType dtype = p.grads.source.dtype;
        if (dtype == DType::Float) return exact_product<float>(p, item.row, edge.column, cell);
        if (dtype == DType::Half) return exact_product<Half>(p, item.row, edge.column, cell);
        return exact_product<BFloat16>(p, item.row, edge.column, cell);
      });
    };
    store_edge_gradient<kMotions>(p.given, k, read_edge<float>(p.given.geometry, item.row, k),
                                  exactly, lane_id() == 0);
  }
}

// Eight lanes take an item. As in sweep.cu, one whose sums all come near what float16 could not
// hold is done again.
template <class F, bool kUsual, int kMotions>
__global__ void __launch_bounds__(128, kMotions == 0 ? 8 : 4)
    chain_rule_kernel(const __grid_constant__ Params p) {
  constexpr int kLanes = 8;
  constexpr int kTrustedExponent = F::kParts == 1 ? -1 : 9;
  const MappedEdges& m = p.edges;
  const int64_t n = global_thread_id() / kLanes;
  const Item item = n < m.count ? m.items[n] : Item{-1};
  EdgeGradientParams given = p.given;
  ScaledPoints points = p.features;
  Geometry& g = given.geometry;
  g.weight_order = nullptr;
  if constexpr (kUsual) assume_usual(g, points);
  float largest_factor = 0, row_factor = 0;
  int largest_sum = kNothing;
  if (item.size > 0) {
    const uint32_t start = *m.starts_of(n);
    const Vector<float> centre = row_position<float>(g, item.row);
    row_factor = p.grads.anchors[item.row].factor;
    const int shift = exponent_of(row_factor) + p.sums_exponent<F>();
    if (!is_something(shift)) row_factor = 0;
    const auto link_of = [&](int e) { return fetch_link(g, item.begin + min(e, item.size - 1)); };
    int e = threadIdx.x % kLanes;
    for (Link link = link_of(e); e < item.size; e += kLanes) {
      const AnchoredEdge edge = points.fetch(g, link, item.begin + e);
      const Quad own = load_read_only(p.sums + start + e);
      const Quad mixed = kMotions > 0 ? load_read_only(p.mixed + start + e) : Quad{};
      link = link_of(e + kLanes);
      const int point = edge.factor > 0 ? ilog2(edge.factor) : kNothing;
      const float size = fabsf(own.at[0]) + fabsf(own.at[1]) + fabsf(own.at[2]) + fabsf(own.at[3]);
      largest_factor = fmaxf(largest_factor, edge.factor);
      largest_sum = max(largest_sum, point + ilog2(size));
      const auto unscaled = [&](const Edge<float>& /*edge*/, const Vector<float>& /*t*/) {
        const auto at = [&](const Quad& sums, int c) { return scaled(sums.at[c], point + shift); };
        return Interpolated<float>{at(own, 0),
                                   {at(own, 1), at(own, 2), at(own, 3)},
                                   {at(mixed, 0), at(mixed, 1), at(mixed, 2)}};
      };
      store_edge_gradient<kMotions>(given, item.begin + e, edge_of(g, item.row, centre, edge.raw),
                                    unscaled, true);
    }
  }
  largest_factor = reduce_lanes(largest_factor, cg::greater<float>(), kLanes);
  largest_sum = reduce_lanes(largest_sum, cg::greater<int>(), kLanes);
  const bool is_doubtful = fmaxf(largest_factor, row_factor) >= Anchor::kTooLarge ||
                           largest_sum < ilog2(largest_factor) + kTrustedExponent;
  unsigned doubtful = __ballot_sync(
      kAllLanes, threadIdx.x % kLanes == 0 && largest_factor > 0 && row_factor > 0 && is_doubtful);
  __syncwarp();
  while (doubtful != 0)
    redo_exactly<kMotions>(p, m.items[n - lane_id() / kLanes + take_last(doubtful) / kLanes]);
}

template <class T, class F>
void edge_gradients(const CudaContext& context, const FusedGradientParams& given) {
  using Layout = SliceLayout<F>;
  using Grads = Format<F::kParts, 4>;
  const Geometry& g = given.edges.geometry;
  const SweepPlan& plan = given.plan;
  const int64_t channels = given.edges.features.channels, outputs = given.grad.channels;
  Params p{given.edges,
           given.filters,
           {given.edges.features, g, F::kGroupChannels, plan.fused.copies_by_edge},
           {given.grad, g.lists.rows, Grads::kGroupChannels},
           {g, kLine, Piece::count(g.lists, plan.piece)}};
  const auto passes = static_cast<int>(ceil_div(p.grads.groups, kPassPanels));
  p.visits = {0,
              p.edges.count,
              plan.fused.block_rows,
              kWarps,
              plan.fused.block_rows / kWarps,
              passes * p.features.groups * p.edges.tiling.tiles};
  while (1 << p.pass_bits < lesser<int64_t>(outputs, kPassPanels * Grads::kGroupChannels))
    ++p.pass_bits;
  const int64_t batches = int64_t{p.features.groups} * p.edges.tiling.tiles * kWarpgroups *
                          Layout::kProducts * p.grads.groups;
  unsigned long long* placed = nullptr;
  allocate_together(context, [&](const auto& place) {
    p.features.lay_out(place, F::kWords);
    p.grads.lay_out(place, Grads::kWords);
    p.edges.lay_out(place, F::kParts);
    place(p.batches, batches);
    place(p.filter_exponent, 1);
    place(p.sums, g.lists.entries);
    if (g.motions > 0) place(p.mixed, g.lists.entries);
    place(placed, 1);
  });

  sample_channels(context, p.features, &p.grads, {placed, p.filter_exponent, 1});
  launch_together(context,
                  FindFilterExponent<T>{
                      p.filters, g.cells() * channels * outputs, static_cast<unsigned>(channels),
                      static_cast<unsigned>(outputs), p.features.channel_exponents,
                      p.grads.channel_exponents, p.filter_exponent},
                  ScalePoints<T, F>{p.features}, ScalePoints<T, Grads>{p.grads});
  const int64_t pairs = batches * kSide * kBatchDepth<F::kParts> / 2;
  launch(context, scale_filter_kernel<T, F>, {ceil_div(pairs, 256), 256}, p, pairs);
  map_edges(context, {g, given.edges.chunk.order, F::kParts, F::kWords, p.features, p.edges, placed,
                      nullptr, false, nullptr, static_cast<int>(plan.piece)});

  const size_t shared_bytes =
      min(p.grads.groups, kPassPanels) * panel_bytes(context.chip, kRows, p.visits.block_rows) +
      p.visits.block_rows * Layout::kRowBytes;
  const int64_t blocks =
      lesser<int64_t>(ceil_div(p.edges.count, p.visits.block_rows), context.chip.multiprocessors);
  launch(context, g.motions > 0 ? edge_sums_kernel<F, 1> : edge_sums_kernel<F, 0>,
         {blocks, kThreads, shared_bytes}, p);
  launch(context,
         g.motions > 0             ? chain_rule_kernel<Grads, false, 1>
         : is_usual(g, p.features) ? chain_rule_kernel<Grads, true, 0>
                                   : chain_rule_kernel<Grads, false, 0>,
         {ceil_div(p.edges.count, 128 / 8), 128}, p);
}

}  // namespace

void run_edge_gradients(const CudaContext& context, const FusedGradientParams& p) {
  dispatch_format(p.grad.dtype, p.plan.fused, [&]<class T, class F>(T, F) {
    if constexpr (F::kWords >= F::kParts) edge_gradients<T, F>(context, p);
  });
}

}  // namespace torch_ops::continuous_conv::fused
