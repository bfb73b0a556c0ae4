// The first stage: a slice of a row's patch, one tile of cells by one group of channels, is
// weights [cells, edges] x features [edges, channels], on mma.sync.
#pragma once

#include "continuous_conv/cuda/fused/mapped.cuh"

namespace torch_ops::continuous_conv::fused {

// Where a number of a slice belongs, within its tile and its group.
struct Element {
  int cell;
  int channel;
};

// A lane's part of a slice. The slice keeps this order, in shared memory and beyond.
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

// The interpolation weights of a step. With lane = 4 group + member, a lane works out cells
// 4 member to 4 member + 3 of two edges, and a transposition hands them to the lanes that need
// them. With kWholeLines those cells are in one line along x.
template <int kParts, bool kWholeLines>
struct Weights {
  Vector<float> first;                        // the centre of the lane's first cell
  Vector<float> others[kWholeLines ? 1 : 3];  // from there
  Sample<float> edges[2];                     // also from there

  __device__ void aim(const MappedEdges& m, int tile) {
    const auto centre = [&](int c) {
      const Vector<int> place = m.tiling.place_of(tile * kTileCells + lane_id() % 4 * 4 + c);
      const float origin = m.origin<kParts>();
      return Vector<float>{origin + place.x, origin + place.y, origin + place.z};
    };
    first = centre(0);
#pragma unroll
    for (int c = 0; c < 3 && !kWholeLines; ++c) others[c] = centre(c + 1) - first;
  }

  // It reads the records here and now, so that their registers are free for the next.
  __device__ void take(const MappedEdges& m, const Record<kParts> (&records)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Sample<float>& edge = edges[half];
      edge = {m.coordinates(records[half]) - first, m.weight(records[half])};
      if constexpr (kParts == 2) edge.weight += 0;
      asm volatile("" : "+f"(edge.t.x), "+f"(edge.t.y), "+f"(edge.t.z), "+f"(edge.weight));
    }
  }

  __device__ void fragments(Fragment (&a)[kParts]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float weights[4];
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        Vector<float> t = edges[half].t;
        if (c > 0) t = kWholeLines ? Vector<float>{t.x - c, t.y, t.z} : t - others[c - 1];
        weights[c] = edges[half].weight * hat(t.z) * hat(t.y) * hat(t.x);
      }
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const auto parts = split<kParts>(weights[2 * pair], weights[2 * pair + 1]);
        for (int part = 0; part < kParts; ++part)
          a[part].at[2 * half + pair] = transposed(parts.at[part]);
      }
    }
  }
};

// Makes a warp's slices. A step's edges are fetched two steps ahead, and its features one.
template <class F, bool kWholeLines>
class SliceMaker {
 public:
  // Ranges are in shared memory: one for each of the warp's `rows` rows, and then the first of the
  // ranges that follow.
  __device__ SliceMaker(const MappedEdges& m, int rows, const uint2* first)
      : m_(m), rows_(rows), later_(Step::first(*first, 0)) {
    fetch_edges();
  }

  __device__ void start(const typename F::Words* lines, int tile, const uint2* ranges) {
    lines_ = lines, ranges_ = ranges;
    weights_.aim(m_, tile);
    later_.row = 0;
    step();
    advance();
  }

  // Calls finish(row, slice) for each row.
  template <class Finish>
  __device__ void sum(const Finish& finish) {
#pragma unroll 1
    for (int row = 0; row < rows_; ++row) {
      Slice<F> slice{};
      for (bool goes_on = true; goes_on;) {
        typename SixteenLines<F>::Columns b;
        features_.take(b);
#pragma unroll
        for (int c = 0; c < F::kVectorChannels; ++c) add_product(slice.sums[c], a_, b[c]);
        goes_on = fetched_row_ == row;
        if (fetched_row_ < rows_) advance();
      }
      finish(row, slice);
    }
  }

 private:
  __device__ void step() {
    later_ = later_.next([&](int row) { return ranges_[row]; });
  }

  // Lane 4 group + member has edges group % 2 and group % 2 + 2 of quarter group / 2.
  __device__ void fetch_edges() {
    uint32_t edges[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      edges[half] = later_.edge(m_, lane_id() / 8, lane_id() / 4 % 2 + 2 * half);
      records_[half] = load_read_only(m_.record<F::kParts>(edges[half]));
    }
    vector_ = load_read_only(m_.vectors + (lane_id() % 2 == 0 ? edges[0] : edges[1]));
    fetched_row_ = later_.row, fetched_left_ = later_.left;
  }

  // Starts all loads at once, since a use of any waits for all, and works while they last.
  __device__ void advance() {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const uint32_t first = __shfl_sync(kAllLanes, vector_, lane_id() % 4 * 8 + e % 2 * 4 + e / 2);
      features_.vectors[e] = {};
      if (e == 0 || e < fetched_left_)
        features_.vectors[e] = load_read_only(lines_ + (first ^ lane_id() / 4));
    }
    weights_.take(m_, records_);
    fetch_edges();
    if (later_.row < rows_) step();
    weights_.fragments(a_);
  }

  const MappedEdges& m_;
  int rows_;
  const typename F::Words* lines_;
  const uint2* ranges_;
  Weights<F::kParts, kWholeLines> weights_;

  SixteenLines<F> features_;  // of this step
  Fragment a_[F::kParts];
  uint32_t vector_;  // of the next
  Record<F::kParts> records_[2];
  int fetched_row_, fetched_left_;
  Step later_;
};

}  // namespace torch_ops::continuous_conv::fused
