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

  __device__ Weights(const MappedEdges& m, int tile) {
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

// What a lane reads of a step's edges. Past the step's end it has a line of zeros, and no weight.
template <int kParts>
struct StepEdges {
  uint32_t vector;            // the first of edge lane % 16
  Record<kParts> records[2];  // in the order of SixteenLines

  __device__ StepEdges(const MappedEdges& m, const Step& step, uint32_t zeros)
      : vector(zeros), records{} {
    load_if(step.has(lane_id() % kStep), m.vectors + (step.at + lane_id() % kStep), vector);
    const int edge = lane_id() / 4 % 2 * 4 + lane_id() / 8;
    const auto* first = reinterpret_cast<const Record<kParts>*>(m.records) + (step.at + edge);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      load_if(step.has(edge + 8 * half), first + 8 * half, records[half]);
  }
};

// Calls finish(row, slice) for each of the warp's `rows` rows, after a barrier of the block.
// `edges` are those of the first step. A step's edges are fetched two steps ahead, and its features
// one.
template <class F, bool kWholeLines, class Finish>
__device__ void sum_slices(const MappedEdges& m, const typename F::Words* lines, uint32_t zeros,
                           int tile, const Ranges& ranges, StepEdges<F::kParts> edges, int rows,
                           const Finish& finish) {
  SixteenLines<F> features;
  Weights<F::kParts, kWholeLines> weights(m, tile);
  Fragment a[F::kParts];
  int next_row = 0;  // of the step whose edges have been fetched
  Step later = ranges.after(ranges.first());
  // Starts all loads at once, since a use of any waits for all, and then works while they last.
  const auto advance = [&] {

#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const uint32_t first = __shfl_sync(kAllLanes, edges.vector, 4 * e + lane_id() % 4);
      features.vectors[e] = load_read_only(lines + (first ^ lane_id() / 4));
    }
    weights.take(m, edges.records);
    edges = {m, later, zeros};
    next_row = later.row;
    later = ranges.after(later);
    weights.fragments(a);
  };
  advance();
  __syncthreads();

#pragma unroll 1
  for (int row = 0; row < rows; ++row) {
    Slice<F> slice{};
    for (bool goes_on = true; goes_on;) {
      typename SixteenLines<F>::Columns b;
      features.take(b);
#pragma unroll
      for (int c = 0; c < F::kVectorChannels; ++c) add_product(slice.sums[c], a, b[c]);
      goes_on = next_row == row;
      if (next_row < rows) advance();
    }
    finish(row, slice);
  }
}

}  // namespace torch_ops::continuous_conv::fused
