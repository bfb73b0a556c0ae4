// Writes the hits of a warp's queries, one to a lane, to their rows.
//
// A store to part of a sector makes L2 read the rest from memory. So the rows are spelled out in
// shared memory, each where its sectors line up with the result's, and then written whole, with a
// lane for each edge.
#pragma once

#include "common/cuda/warp.cuh"
#include "neighbors/cuda/hits.cuh"
#include "neighbors/probe.h"

namespace torch_ops::neighbors {

template <class P>
struct Lister {
  using T = typename P::Scalar;
  static constexpr int kRoom = 2048;
  static constexpr int kSector = 8;
  static constexpr int kCandidates = kKept * kWords * kWarp;
  static constexpr unsigned kIsEdge = kWarp * kCandidates;
  static_assert(kRoom >= kCandidates + kSector && kIsEdge < 1 << 16);

  struct Memory {
    alignas(16) uint16_t edges[kRoom];  // kIsEdge + query * kCandidates + candidate, or 0
    uint32_t candidates[kCandidates];   // their sorted positions
    Spot<T> queries[kWarp];             // in place of an index, where its room in `edges` ends
    int64_t offsets[kWarp];             // from a place in `edges` to the one in the result
    T periods[P::kIsPeriodic ? kWarp : 1][3];
  };

  Memory& memory;
  const Tree& tree;
  const SearchResult& out;
  const P& probe;
  bool excludes_self;
  int64_t edge, end;  // what is left of this lane's row

  // This lane has `count` hits in hits_of(0) to hits_of(batches - 1). A round takes the rows that
  // fit.
  template <class HitsOf>
  __device__ void list(int count, int batches, const HitsOf& hits_of) {
    const int lead = edge % kSector,
              span = count > 0 ? (lead + count + kSector - 1) / kSector * kSector : 0;
    const int after = scan_lanes(span, lane_id());
    for (unsigned left = __ballot_sync(kAllLanes, count > 0); left != 0;) {
      const int base = __shfl_sync(kAllLanes, after - span, __ffs(left) - 1);
      const unsigned rows = __ballot_sync(kAllLanes, after - base <= kRoom) & left;
      left ^= rows;
      const int size = greatest_of_lanes(holds_this_lane(rows) ? after - base : 0);
      for (int at = lane_id(); at < size / kSector; at += kWarp)
        reinterpret_cast<uint4*>(memory.edges)[at] = {};
      __syncwarp();

      const int start = after - span - base + lead;
      int place = start;
      Hits next = hits_of(0);
      for (int n = 0; n < batches; ++n) {
        Hits hits = next;
        if (n + 1 < batches) next = hits_of(n + 1);
        if (!holds_this_lane(rows)) hits.within = {};
        if (excludes_self) drop_self(hits);
        place = spell_out(hits, n, place);
      }
      const auto taken = static_cast<int>(lesser<int64_t>(place - start, end - edge));
      memory.queries[lane_id()] = {{probe.at[0], probe.at[1], probe.at[2]}, start + taken};
      memory.offsets[lane_id()] = edge - start;
      for (int a = 0; P::kIsPeriodic && a < 3; ++a) memory.periods[lane_id()][a] = probe.period[a];
      edge += taken;
      __syncwarp();
      write(size);
      __syncwarp();
    }
  }

  // For a batch whose rows get long pieces from it: straight from the candidates.
  __device__ void list_directly(const Hits& hits, const Spot<T> (&points)[kWords],
                                unsigned queries) {
    while (queries != 0) {
      const int q = take_last(queries);
      const auto of_row = [&](auto value) { return __shfl_sync(kAllLanes, value, q); };
      P query = probe;
      for (int a = 0; a < 3; ++a) {
        query.at[a] = of_row(probe.at[a]);
        if (P::kIsPeriodic) query.period[a] = of_row(probe.period[a]);
      }
      const int32_t self = of_row(probe.self);
      const int64_t last = of_row(end);
      int64_t to = of_row(edge);
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        const bool is_hit = holds_this_lane(of_row(hits.within.at[w])) & (points[w].index != self);
        const unsigned found = __ballot_sync(kAllLanes, is_hit);
        if (const int64_t at = to + rank_among(found); is_hit && at < last)
          store(at, query, points[w]);
        to += __popc(found);
      }
      if (lane_id() == q) edge = lesser(to, last);
    }
  }

  __device__ void store(int64_t at, const P& query, const Spot<T>& point) const {
    out.index[at] = point.index;
    static_cast<T*>(out.distance)[at] = query.distance(point);
  }

  __device__ void drop_self(Hits& hits) const {
    int32_t index[kWords];
    for (int w = 0; w < kWords; ++w) index[w] = spot_at<T>(tree, hits.positions.at[w]).index;
#pragma unroll 2
    for (int c = 0; c < kWarp; ++c) {
      for (int w = 0; w < kWords; ++w) {
        if (__shfl_sync(kAllLanes, index[w], c) == probe.self) hits.within.at[w] &= ~(1U << c);
      }
    }
  }

  // Batch n into `edges`, from this lane's `place` on. Returns its next.
  __device__ int spell_out(const Hits& hits, int n, int place) {
    const int first = n * kWords * kWarp, after = place + count_bits(hits.within);
    for (int w = 0; w < kWords; ++w)
      memory.candidates[first + w * kWarp + lane_id()] = hits.positions.at[w];
    unsigned queries = __ballot_sync(kAllLanes, after > place);
    if (__popc(queries) > 6) {
      // Each lane its own, backwards, and two in a turn.
      uint16_t* to = memory.edges + after;
      for (int w = kWords - 1; w >= 0; --w) {
        const unsigned word = kIsEdge + lane_id() * kCandidates + first + w * kWarp;
        for (unsigned bits = hits.within.at[w]; bits != 0;) {
          *--to = word + take_last(bits);
          if (bits != 0) *--to = word + take_last(bits);
        }
      }
    } else {
      while (queries != 0) {
        const int q = take_last(queries);
        int to = __shfl_sync(kAllLanes, place, q);
        for (int w = 0; w < kWords; ++w) {
          const unsigned bits = __shfl_sync(kAllLanes, hits.within.at[w], q);
          if (holds_this_lane(bits))
            memory.edges[to + rank_among(bits)] =
                kIsEdge + q * kCandidates + first + w * kWarp + lane_id();
          to += __popc(bits);
        }
      }
    }
    return after;
  }

  __device__ void write(int size) const {
    constexpr int kInFlight = 32 / sizeof(T);
    for (int first = lane_id(); first - lane_id() < size; first += kInFlight * kWarp) {
      unsigned edges[kInFlight];
      Spot<T> points[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        edges[n] = first + n * kWarp < size ? memory.edges[first + n * kWarp] : 0;
        points[n] = spot_at<T>(tree, memory.candidates[edges[n] % kCandidates]);
      }
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const int place = first + n * kWarp, q = edges[n] / kCandidates % kWarp;
        const Spot<T> own = memory.queries[q];
        P query = probe;
        for (int a = 0; a < 3; ++a) {
          query.at[a] = own.at[a];
          if (P::kIsPeriodic) query.period[a] = memory.periods[q][a];
        }
        if ((edges[n] != 0) & (place < own.index))
          store(memory.offsets[q] + place, query, points[n]);
      }
    }
  }
};

}  // namespace torch_ops::neighbors
