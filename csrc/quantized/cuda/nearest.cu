// The k nearest codes, at a cost that does not depend on the data.
//
// Cut the database into buckets of adjacent codes. A query's k nearest lie in the k buckets whose
// own nearest are best, with ties to the lower bucket. So tensor cores find only each bucket's
// minimum, and just the chosen buckets' distances are worked out again and kept.
#include <bit>
#include <cub/block/block_scan.cuh>

#include "common/cuda/warp.cuh"
#include "quantized/cuda/words.cuh"

namespace torch_ops::quantized {
namespace {

constexpr int kWarps = 8;
constexpr int kCodes = 64;     // of a warp; a bucket is those of 1, 2, 4 or 8 warps
constexpr int kQueries = 256;  // between two stores of the minima
constexpr int32_t kFar = 1 << 30;

// A warp keeps its codes in registers, kSteps x 64 bytes of each, and runs through the queries.
// minima: [queries, buckets], less the query's own ones but plus the bits of a code.
template <int kSteps, bool kWhole>
__global__ void __launch_bounds__(kWarps* kWarp, 2)
    minima_kernel(NearestCodes p, int merged, int64_t buckets, int32_t* minima) {
  __shared__ int32_t staged[kQueries][kWarps + 1];
  const int warp = threadIdx.x / kWarp;
  const int64_t first_code = (block::id() * kWarps + warp) * kCodes + lane_id() / 4;
  const int64_t own_bytes = p.bytes - lane_id() % 4 * 16;
  const auto row = [&](const PackedRows& x, int64_t i) {
    return x.data + lesser(i, x.rows - 1) * x.stride + lane_id() % 4 * 16;
  };
  Words codes[kCodes / 8][kSteps];
  const auto load_codes = [&](int64_t first) {
#pragma unroll
    for (int at = 0; at < kCodes / 8 * kSteps; ++at)
      codes[at / kSteps][at % kSteps] = load_words(row(p.database, first_code + at / kSteps * 8),
                                                   first + at % kSteps * 64, own_bytes);
  };
  // Codes past the end repeat the last one, which changes no minimum that is stored.
  int32_t ones[kCodes / 8] = {};
  for (int64_t first = 0; first < (kWhole ? 1 : p.bytes); first += 64 * kSteps) {
    load_codes(first);
#pragma unroll
    for (int at = 0; at < kCodes / 8 * kSteps * 4; ++at)
      ones[at / 4 / kSteps] += __popc(codes[at / 4 / kSteps][at / 4 % kSteps].at[at % 4]);
  }
#pragma unroll
  for (int32_t& count : ones) {
    count = sum_lanes(count, 4);
  }

  for (int64_t first_query = 0; first_query < p.queries.rows; first_query += kQueries) {
    const auto count = static_cast<int>(lesser<int64_t>(kQueries, p.queries.rows - first_query));
#pragma unroll 2
    for (int q = 0; q < count; q += 8) {
      const uint8_t* query = row(p.queries, first_query + q + lane_id() / 4);
      int32_t sums[kCodes / 16][4] = {};
      for (int64_t first = 0; first < (kWhole ? 1 : p.bytes); first += 64 * kSteps) {
        if (!kWhole) load_codes(first);
#pragma unroll
        for (int s = 0; s < kSteps; ++s) {
          const Words words = load_words(query, first + s * 64, own_bytes);
#pragma unroll
          for (int i = 0; i < kCodes / 16; ++i)
            mma<MmaKind::Bits>(sums[i], codes[2 * i][s], codes[2 * i + 1][s], words);
        }
      }
      int32_t best[2] = {kFar, kFar};
#pragma unroll
      for (int at = 0; at < kCodes / 4; ++at)
        best[at % 2] = min(best[at % 2], ones[at / 2] - 2 * sums[at / 4][at % 4]);
      // Lanes swap one of their two queries, so that each goes on with a single one.
      const bool odd = (lane_id() & 4) != 0;
      int32_t least =
          min(odd ? best[1] : best[0], __shfl_xor_sync(kAllLanes, odd ? best[0] : best[1], 4));
      least = reduce_lanes(least, cg::less<int>(), kWarp, 8);
      if (lane_id() < 8) staged[q + lane_id() % 4 * 2 + odd][warp] = least;
    }
    __syncthreads();
    const int shift = __popc(kWarps / merged - 1);
    for (int at = threadIdx.x; at < count << shift; at += kWarps * kWarp) {
      const int own = at & (kWarps / merged - 1);
      const int64_t bucket = (block::id() << shift) + own;
      int32_t least = kFar;
      for (int w = 0; w < merged; ++w) least = min(least, staged[at >> shift][own * merged + w]);
      if (bucket < buckets)
        minima[(first_query + (at >> shift)) * buckets + bucket] =
            least + static_cast<int32_t>(8 * p.bytes);
    }
    __syncthreads();
  }
}

// The buckets that each query looks into.
struct Chosen {
  int64_t* buckets;  // [queries, count], rising
  int64_t count;
  int size;  // of a bucket

  __device__ int64_t code(int64_t query, int64_t candidate) const {
    return buckets[query * count + candidate / size] * size + candidate % size;
  }
};

// Four lanes take one candidate. distances: [queries, chosen.count * chosen.size]
__global__ void distances_kernel(NearestCodes p, Chosen chosen, int32_t* distances) {
  const int64_t n = global_thread_id() / 4;
  const int64_t query = n / (chosen.count * chosen.size);
  const int64_t code = chosen.code(query, n - query * chosen.count * chosen.size);
  int32_t distance = 0;
#pragma unroll 2
  for (int64_t at = lane_id() % 4 * 16; at < p.bytes && code < p.database.rows; at += 64) {
    const Words a = load_words(p.queries.data + query * p.queries.stride, at, p.bytes);
    const Words b = load_words(p.database.data + code * p.database.stride, at, p.bytes);
    for (int w = 0; w < 4; ++w) distance += __popc(a.at[w] ^ b.at[w]);
  }
  distance = sum_lanes(distance, 4);
  if (lane_id() % 4 == 0)
    distances[n] = code < p.database.rows ? distance : static_cast<int32_t>(8 * p.bytes + 1);
}

constexpr int kSelectThreads = 1024;
constexpr int kDigitBits = 12;

// The whole block finds the k least of some values below 2^bits, ties to the lower position, and
// calls emit(rank by position, position). It counts digits from the top to find the k-th.
template <class Emit>
__device__ void select_least(const int32_t* values, int64_t count, int64_t k, int bits,
                             const Emit& emit) {
  constexpr int kBins = (1 << kDigitBits) / kSelectThreads;  // of a thread
  using Scan = cub::BlockScan<uint64_t, kSelectThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  __shared__ unsigned bins[1 << kDigitBits];
  __shared__ uint64_t found[2];
  uint64_t limit = 0;  // the digits of the k-th value so far
  uint64_t ties = k;   // how many are wanted of the values that have them
  for (int shift = (bits - 1) / kDigitBits * kDigitBits; shift >= 0; shift -= kDigitBits) {
    block::fill(bins, 1 << kDigitBits, 0U);
    __syncthreads();
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < count; i += kSelectThreads) {
      const uint32_t digits = values[i] >> shift;
      if (digits >> kDigitBits == limit) atomicAdd(&bins[digits % (1 << kDigitBits)], 1);
    }
    __syncthreads();
    uint64_t before = 0;
    for (int b = 0; b < kBins; ++b) before += bins[threadIdx.x * kBins + b];
    Scan(scan).ExclusiveSum(before, before);
    for (int bin = threadIdx.x * kBins; bin < (threadIdx.x + 1) * kBins; before += bins[bin++]) {
      if (before < ties && ties <= before + bins[bin])
        found[0] = limit << kDigitBits | bin, found[1] = ties - before;
    }
    __syncthreads();
    limit = found[0], ties = found[1];
  }

  // A warp takes a range. It counts the values below the limit in the high word, and ties in the
  // low.
  const int64_t range = ceil_div(count, kSelectThreads) * kWarp;
  const int64_t begin = threadIdx.x / kWarp * range + lane_id();
  const auto tally = [&](int64_t i) -> uint64_t {
    return i >= count || values[i] > limit ? 0 : values[i] < limit ? uint64_t{1} << 32 : 1;
  };
  uint64_t before = 0;
#pragma unroll 4
  for (int64_t i = 0; i < range; i += kWarp) before += tally(begin + i);
  Scan(scan).ExclusiveSum(before, before);
  before = __shfl_sync(kAllLanes, before, 0);
  for (int64_t i = 0; i < range; i += kWarp) {
    const uint64_t own = tally(begin + i);
    const unsigned below = __ballot_sync(kAllLanes, own > 1);
    const unsigned tied = __ballot_sync(kAllLanes, own == 1);
    const auto after = [&](unsigned lanes) {
      return before + (uint64_t{1} << 32) * __popc(below & lanes) + __popc(tied & lanes);
    };
    const uint64_t mine = after((1U << lane_id()) - 1);
    const uint64_t tied_before = static_cast<uint32_t>(mine);
    if (own > 1 || (own == 1 && tied_before < ties))
      emit((mine >> 32) + lesser(tied_before, ties), begin + i);
    before = after(kAllLanes);
  }
}

__global__ void __launch_bounds__(kSelectThreads, 2)
    choose_kernel(const int32_t* minima, int64_t buckets, int bits, Chosen chosen) {
  select_least(minima + block::id() * buckets, buckets, chosen.count, bits,
               [&](int64_t rank, int64_t bucket) {
                 chosen.buckets[block::id() * chosen.count + rank] = bucket;
               });
}

__global__ void __launch_bounds__(kSelectThreads, 2)
    finish_kernel(NearestCodes p, Chosen chosen, int bits, const int32_t* distances) {
  __shared__ int32_t own_distances[kLongestSorted];
  __shared__ int64_t own_indices[kLongestSorted];
  const int64_t query = block::id();
  const int64_t count = chosen.count * chosen.size;
  const bool sorts = p.k <= kLongestSorted;
  select_least(distances + query * count, count, p.k, bits, [&](int64_t rank, int64_t candidate) {
    (sorts ? own_distances : p.distances + query * p.k)[rank] =
        distances[query * count + candidate];
    (sorts ? own_indices : p.indices + query * p.k)[rank] = chosen.code(query, candidate);
  });
  __syncthreads();
  if (const int me = threadIdx.x; sorts && me < p.k) {
    int rank = 0;
    for (int other = 0; other < p.k; ++other)
      rank += own_distances[other] < own_distances[me] + (other < me);
    p.distances[query * p.k + rank] = own_distances[me];
    p.indices[query * p.k + rank] = own_indices[me];
  }
}

}  // namespace

void nearest_codes(const CudaContext& context, const NearestCodes& search) {
  NearestCodes all = search;
  align_rows(context, all.queries, 8 * search.bytes, 1);
  all.bytes = align_rows(context, all.database, 8 * search.bytes, 1);
  // Larger buckets leave fewer minima to choose from, but more codes to read again.
  int merged = 1;
  while (merged < kWarps &&
         all.k * all.bytes * (merged * kCodes) * (merged * kCodes) < 8 * all.database.rows)
    merged *= 2;
  const int size = merged * kCodes;
  const int64_t buckets = ceil_div(all.database.rows, size);
  const int64_t count = lesser(all.k, buckets);
  const int bits = std::bit_width<uint64_t>(16 * all.bytes + 1);

  // Queries go in batches whose scratch memory is at most 128 MB, or that of one.
  const int64_t batch =
      lesser(all.queries.rows, greater<int64_t>(1, (32 << 20) / (buckets + count * (size + 2))));
  auto* minima = context.scratch<int32_t>(batch * buckets);
  auto* distances = context.scratch<int32_t>(batch * count * size);
  const Chosen chosen{context.scratch<int64_t>(batch * count), count, size};
  const auto kernel = all.bytes <= 64    ? minima_kernel<1, true>
                      : all.bytes <= 128 ? minima_kernel<2, true>
                                         : minima_kernel<2, false>;
  for (int64_t first = 0; first < all.queries.rows; first += batch) {
    NearestCodes p = all;
    p.queries.data += first * p.queries.stride,
        p.queries.rows = lesser(batch, all.queries.rows - first);
    p.distances += first * p.k, p.indices += first * p.k;
    launch(context, kernel, {ceil_div(p.database.rows, kWarps * kCodes), kWarps * kWarp}, p, merged,
           buckets, minima);
    launch(context, choose_kernel, {p.queries.rows, kSelectThreads}, minima, buckets, bits, chosen);
    launch(context, distances_kernel, {p.queries.rows * count * merged, 4 * kCodes}, p, chosen,
           distances);
    launch(context, finish_kernel, {p.queries.rows, kSelectThreads}, p, chosen, bits, distances);
  }
}

}  // namespace torch_ops::quantized
