// A patch of any filter, summed in shared memory.
//
// A block takes a tile of the patch; lanes are channels. The eight cells around an edge all differ
// in the parities of their x, y and z, so each of eight warps owns the cells of one parity and adds
// to them without atomics or barriers.
#pragma once

#include "common/cuda/launch.cuh"
#include "continuous_conv/edge_terms.h"

namespace torch_ops::continuous_conv {

struct PatchTiles {
  static constexpr int kParities = 8;
  static constexpr int kThreads = kParities * kWarp;
  static constexpr int kCells = 128;
  static constexpr int kBatch = 64;
  // Edges that are summed apart, so that a row keeps its digits.
  static constexpr int kRun = 2 * kBatch;

  int64_t width;  // of a patch's cell, at least the channels
  int across;     // tiles of channels
  int64_t count;

  PatchTiles(const Geometry& g, int64_t width)
      : width(width),
        across(static_cast<int>(ceil_div(width, kWarp))),
        count(across * ceil_div(g.cells(), kCells)) {}

  // The whole block writes one tile of `patch`, from some edges of row i.
  template <class T>
  __device__ void sum(const Geometry& g, PointRows<const void*> features, int64_t i, Row edges,
                      int64_t number, Acc<T>* patch) const {
    using A = Acc<T>;
    __shared__ A tile[kCells * kWarp];
    __shared__ A weights[kParities][kBatch];
    __shared__ int cells[kParities][kBatch];  // within the tile, or -1
    __shared__ int32_t columns[kBatch];
    const int64_t channel = number % across * kWarp + lane_id();
    const auto first_cell = static_cast<int>(number / across * kCells);
    const int tile_cells = min(kCells, g.cells() - first_cell);
    const int warp = threadIdx.x / kWarp;

    const auto feature_of = [&](int32_t column) {
      const bool known = column >= 0 && channel < features.channels;
      return known
                 ? widen(static_cast<const T*>(features.data)[column * features.channels + channel])
                 : 0;
    };

    // With a basis, each warp has every eighth cell, and needs no other.
    const auto add_basis_batch = [&](int64_t first, int size) {
      constexpr int kTogether = 4;
      for (int cell = warp; cell < tile_cells; cell += kTogether * kParities) {
        A sums[kTogether] = {};
#pragma unroll 4
        for (int e = 0; e < size; ++e) {
          const auto edge = BasisEdge<A>::read(g, first + e);
          const A value = feature_of(edge.column);
          for (int n = 0; n < kTogether; ++n)
            sums[n] += edge[first_cell + min(cell + n * kParities, tile_cells - 1)] * value;
        }
        for (int n = 0; n < kTogether; ++n) {
          if (cell + n * kParities < tile_cells)
            tile[(cell + n * kParities) * kWarp + lane_id()] += sums[n];
        }
      }
    };

    const auto add_batch = [&](int64_t first, int size) {
      if (g.has_basis) return add_basis_batch(first, size);
      if (const int e = threadIdx.x; e < size) {
        const EdgeTerms<A> terms = edge_terms<A>(g, i, first + e);
        const Corners<A> corners(g, terms.t);
        const auto parity = [](A t) { return static_cast<int>(floor(t)) & 1; };
        const int lowest = parity(terms.t.x) | parity(terms.t.y) << 1 | parity(terms.t.z) << 2;
        columns[e] = terms.column;
#pragma unroll
        for (int c = 0; c < 8; ++c) {
          const int cell = corners.cell(c) - first_cell;
          const bool counts = g.motions > 0 ? corners.is_inside(c) : corners.weight(c) != 0;
          cells[c ^ lowest][e] = counts && cell < tile_cells ? cell : -1;
          weights[c ^ lowest][e] = terms.weights[c];
        }
      }
      __syncthreads();
#pragma unroll 8
      for (int e = 0; e < size; ++e) {
        const A value = feature_of(columns[e]);
        if (cells[warp][e] >= 0)
          tile[cells[warp][e] * kWarp + lane_id()] += weights[warp][e] * value;
      }
      __syncthreads();
    };

    // Each thread clears what it has written out, so runs and calls need no barrier between them.
    int64_t run = edges.begin;
    do {
      for (int cell = warp; cell < tile_cells; cell += kParities)
        tile[cell * kWarp + lane_id()] = edges.valid ? 0 : poison<A>();
      const int64_t end = lesser(run + kRun, edges.end);
      for (int64_t first = run; first < end; first += kBatch)
        add_batch(first, static_cast<int>(lesser<int64_t>(kBatch, end - first)));
      for (int cell = warp; cell < tile_cells && channel < width; cell += kParities) {
        A& out = patch[(first_cell + cell) * width + channel];
        out = tile[cell * kWarp + lane_id()] + (run > edges.begin ? out : 0);
      }
    } while ((run += kRun) < edges.end);
  }
};

}  // namespace torch_ops::continuous_conv
