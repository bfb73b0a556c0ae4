// The left operand of the first stage: the weights of a step's edges in a tile's cells.
//
// With lane = 4 group + member, a lane works out cells 4 member to 4 member + 3 of two edges, and a
// transposition hands them to the lanes that need them. Each kind of weights has
//   aim(m, tile)     before a slice's first step is taken,
//   fetch(m, edges)  which starts the loads for the next step,
//   take(m)          which reads those here and now, so that their registers are free again, and
//   fragments(a)     for the step that was taken. With kIsLate that waits for further loads.
#pragma once

#include "continuous_conv/cuda/fused/mapped.cuh"

namespace torch_ops::continuous_conv::fused {

constexpr int kLaneCells = 4;

// weight_of(edge, cell) gives the lane's.
template <int kParts, class WeightOf>
__device__ void to_fragments(const WeightOf& weight_of, Fragment (&a)[kParts]) {
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    const auto parts =
        split<kParts>(weight_of(at / 2, at % 2 * 2), weight_of(at / 2, at % 2 * 2 + 1));
    for (int part = 0; part < kParts; ++part) a[part].at[at] = transposed(parts.at[part]);
  }
}

template <int kParts>
struct FetchedRecords {
  Record<kParts> records[2];

  __device__ void fetch(const MappedEdges& m, const uint32_t (&edges)[2]) {
    for (int e = 0; e < 2; ++e) records[e] = load_read_only(m.record<kParts>(edges[e]));
  }
};

// With kWholeLines the lane's cells are in one line along x.
template <int kParts, bool kWholeLines>
struct LaneCells {
  Vector<float> first;  // its centre
  Vector<float> others[kWholeLines ? 1 : kLaneCells - 1];

  __device__ void aim(const MappedEdges& m, int tile) {
    const float cell = tile * kTileCells + lane_id() % 4 * kLaneCells;
    first = m.tiling.centre_of(cell, m.origin<kParts>());
#pragma unroll
    for (int c = 1; c < kLaneCells && !kWholeLines; ++c)
      others[c - 1] = m.tiling.centre_of(cell + c, m.origin<kParts>()) - first;
  }

  // A place as seen from cell c, given as seen from the first.
  __device__ Vector<float> from(int c, const Vector<float>& t) const {
    if (c == 0) return t;
    return kWholeLines ? Vector<float>{t.x - c, t.y, t.z} : t - others[c - 1];
  }
};

// Those of the interpolation.
template <int kParts, bool kWholeLines>
struct GridWeights : FetchedRecords<kParts>, LaneCells<kParts, kWholeLines> {
  static constexpr bool kIsLate = false;
  Sample<float> edges[2];

  __device__ void take(const MappedEdges& m) {
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      Sample<float>& edge = edges[e];
      edge = {m.coordinates(this->records[e]) - this->first, m.weight(this->records[e])};
      if constexpr (kParts == 2) edge.weight += 0;  // a use, which a copy is not
      asm volatile("" : "+f"(edge.t.x), "+f"(edge.t.y), "+f"(edge.t.z), "+f"(edge.weight));
    }
  }

  __device__ void fragments(Fragment (&a)[kParts]) const {
    to_fragments(
        [&](int e, int c) {
          const Vector<float> t = this->from(c, edges[e].t);
          return edges[e].weight * hat(t.z) * hat(t.y) * hat(t.x);
        },
        a);
  }
};

// Their derivative along a motion: the record's weight times them, plus a pace times their slope
// along each axis.
template <int kParts, bool kWholeLines>
struct MovingWeights : FetchedRecords<kParts>, LaneCells<kParts, kWholeLines> {
  static constexpr bool kIsLate = true;
  uint32_t fetched[2];
  Tap taps[2][3];
  float weights[2];
  float4 paces[2];

  __device__ void fetch(const MappedEdges& m, const uint32_t (&edges)[2]) {
    FetchedRecords<kParts>::fetch(m, edges);
    fetched[0] = edges[0], fetched[1] = edges[1];
  }

  __device__ void take(const MappedEdges& m) {
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const Vector<float> t = m.coordinates(this->records[e]);
      for (int a = 0; a < 3; ++a) taps[e][a] = {t[a], this->first[a]};
      weights[e] = m.weight(this->records[e]);
      paces[e] = load_read_only(m.paces + fetched[e]);
    }
  }

  __device__ void fragments(Fragment (&a)[kParts]) const {
    to_fragments(
        [&](int e, int c) {
          Tap x = taps[e][0], y = taps[e][1], z = taps[e][2];
          const Vector<float> below = this->from(c, {x.below, y.below, z.below});
          x.below = below.x, y.below = below.y, z.below = below.z;
          const float across = y.weight() * z.weight();
          const float still = weights[e] * across + paces[e].y * y.slope() * z.weight() +
                              paces[e].z * y.weight() * z.slope();
          return still * x.weight() + paces[e].x * across * x.slope();
        },
        a);
  }
};

// A given basis. A record holds the edge's place in it, and a factor.
template <int kParts>
struct BasisWeights {
  static constexpr bool kIsLate = true;
  uint2 records[2];
  int first_cell;
  float factors[2];
  float values[2][kLaneCells];

  __device__ void aim(const MappedEdges& /*m*/, int tile) {
    first_cell = tile * kTileCells + lane_id() % 4 * kLaneCells;
  }

  __device__ void fetch(const MappedEdges& m, const uint32_t (&edges)[2]) {
    for (int e = 0; e < 2; ++e) records[e] = load_read_only(m.record<1>(edges[e]));
  }

  __device__ void take(const MappedEdges& m) {
    const int size = m.tiling.size[0];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int count = records[e].x == m.none ? 0 : size - first_cell;
      const float* first = m.basis + int64_t{records[e].x} * size + first_cell;
      factors[e] = __uint_as_float(records[e].y) + 0;
      asm volatile("" : "+f"(factors[e]));
#pragma unroll
      for (int c = 0; c < kLaneCells; ++c) values[e][c] = c < count ? __ldg(first + c) : 0;
    }
  }

  __device__ void fragments(Fragment (&a)[kParts]) const {
    to_fragments([&](int e, int c) { return factors[e] * values[e][c]; }, a);
  }
};

}  // namespace torch_ops::continuous_conv::fused
