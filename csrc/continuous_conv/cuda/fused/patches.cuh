// The first stage: a slice of a row's patch, one tile of cells by one group of channels, is
// weights [cells, edges] x features [edges, channels], on mma.sync.
#pragma once

#include "continuous_conv/cuda/fused/weights.cuh"

namespace torch_ops::continuous_conv::fused {

// Where a number of a slice belongs, within its tile and its group.
struct Element {
  int cell;
  int channel;
};

// A lane's part of a slice.
template <class F>
struct Slice {
  static constexpr int kLaneValues = 4 * F::kVectorChannels;
  float sums[F::kVectorChannels][4];

  __device__ static Element element(int lane, int value) {
    const int group = lane / 4, i = value % 4;
    return {group / 2 * 4 + i / 2 * 2 + group % 2,
            (lane % 4 * 2 + i % 2) * F::kVectorChannels + value / 4};
  }

  // Values 2 n and 2 n + 1, scaled to at most kTop.
  __device__ Pack<uint32_t, F::kParts> pair(int n) const {
    constexpr float kScale = 1.0F / (1 << (F::kFeatureTop + F::kWeightTop - kTop));
    const float* two = sums[n / 2] + n % 2 * 2;
    return F::kParts == 1 ? split<F::kParts>(two[0], two[1])
                          : split<F::kParts>(kScale * two[0], kScale * two[1]);
  }
};

// In shared memory and beyond, each part of a slice is pieces of the lanes' values: the first of
// all lanes, then the second, and so on.
template <class F>
struct SliceLayout {
  static constexpr int kPieceValues = lesser(8, Slice<F>::kLaneValues);
  static constexpr int kPieces = Slice<F>::kLaneValues / kPieceValues;
  static constexpr int kDepth = kWarp * Slice<F>::kLaneValues;
  static constexpr int kPanels = 4 * F::kWords;  // of 128 bytes in each row
  static_assert(kDepth == kTileCells * F::kGroupChannels &&
                128 * kPanels == 2 * F::kParts * kDepth);

  __device__ static Element element(int depth) {
    const int piece = depth / (kWarp * kPieceValues);
    return Slice<F>::element(depth / kPieceValues % kWarp,
                             piece * kPieceValues + depth % kPieceValues);
  }
};

// The sums of a long row's earlier steps. They are seldom needed, and kept out of the registers.
template <class F>
struct RunTotals {
  float values[Slice<F>::kLaneValues];

  __device__ void add_to(Slice<F>& slice) const {
#pragma unroll
    for (int at = 0; at < Slice<F>::kLaneValues; ++at) {
      float value;
      asm volatile("ld.local.f32 %0, [%1];"
                   : "=f"(value)
                   : "l"(__cvta_generic_to_local(values + at))
                   : "memory");
      slice.sums[at / 4][at % 4] += value;
    }
  }

  __device__ void take(Slice<F>& slice, bool adds) {
    if (adds) add_to(slice);
#pragma unroll
    for (int at = 0; at < Slice<F>::kLaneValues; ++at)
      asm volatile("st.local.f32 [%0], %1;" ::"l"(__cvta_generic_to_local(values + at)),
                   "f"(slice.sums[at / 4][at % 4])
                   : "memory");
    slice = {};
  }
};

// Makes a warp's slices. A step's edges are fetched two steps ahead, and its features one.
template <class F, class Weights>
class SliceMaker {
 public:
  __device__ SliceMaker(const MappedEdges& m, const ScaledPoints& points, const Visits& visits,
                        int warp)
      : m_(m), points_(points), visits_(visits), warp_(warp) {
    asm volatile("" : "+r"(lane_));  // or it is read anew in each step
    ranges_.slide<F>(m, visits, warp, 0);
    step();
    fetch_edges();
    step();
    advance();
  }

  // That of the next visit.
  __device__ Slice<F> next() {
    Slice<F> slice;
    const int visit = visit_++;
    ranges_.slide<F>(m_, visits_, warp_, visit);
    add_step<true>(slice);
    RunTotals<F> totals;
    for (int steps = 1;; ++steps) {
      const bool goes_on = fetched_visit_ == visit;
      advance();
      if (!goes_on) {
        if (F::kParts == 2 && steps > kRun) totals.add_to(slice);
        return slice;
      }
      if (F::kParts == 2 && steps % kRun == 0) totals.take(slice, steps > kRun);
      add_step<false>(slice);
    }
  }

 private:
  static constexpr int kRun = 32;  // steps that are summed apart, so that float32 keeps its digits

  template <bool kFirst>
  __device__ void add_step(Slice<F>& slice) {
    if constexpr (Weights::kIsLate) weights_.fragments(a_);
    typename SixteenLines<F>::Columns b;
    features_.take(b);
    if constexpr (kFirst) slice = {};
#pragma unroll
    for (int c = 0; c < F::kVectorChannels; ++c) add_product<kFirst>(slice.sums[c], a_, b[c]);
  }

  __device__ void step() { later_ = later_.next(ranges_); }

  // Lane 4 group + member has edges group % 2 and group % 2 + 2 of quarter group / 2.
  __device__ void fetch_edges() {
    uint32_t edges[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      edges[half] = later_.edge(m_, lane_ / 8, lane_ / 4 % 2 + 2 * half);
    }
    weights_.fetch(m_, edges);
    vector_ = load_read_only(m_.vectors + (lane_ % 2 == 0 ? edges[0] : edges[1]));
    fetched_visit_ = later_.visit, fetched_left_ = later_.left;
  }

  // Starts all loads at once, since a use of any waits for all, and works while they last.
  __device__ void advance() {
    if (fetched_visit_ == slice_end_) {
      slice_end_ += visits_.rows;
      if (++tile_ == m_.tiling.tiles)
        tile_ = 0, group_ = group_ + 1 < points_.groups ? group_ + 1 : 0;
      lines_ = points_.group<F>(group_);
      weights_.aim(m_, tile_);
    }
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const uint32_t first = __shfl_sync(kAllLanes, vector_, lane_ % 4 * 8 + e % 2 * 4 + e / 2);
      features_.vectors[e] = {};
      if (e == 0 || e < fetched_left_)
        features_.vectors[e] = load_read_only(lines_ + (first ^ lane_ / 4));
    }
    weights_.take(m_);
    fetch_edges();
    step();
    if constexpr (!Weights::kIsLate) weights_.fragments(a_);
  }

  const MappedEdges& m_;
  const ScaledPoints& points_;
  const Visits& visits_;
  int warp_;
  unsigned lane_ = lane_id();
  int visit_ = 0;

  // This step, and its slice.
  SixteenLines<F> features_;
  Fragment a_[F::kParts];
  int slice_end_ = 0, tile_ = -1, group_ = 0;
  const typename F::Words* lines_;
  Weights weights_;

  // The next.
  uint32_t vector_;

  int fetched_visit_, fetched_left_;

  Step later_{.visit = -1};
  Ranges ranges_;
};

}  // namespace torch_ops::continuous_conv::fused
