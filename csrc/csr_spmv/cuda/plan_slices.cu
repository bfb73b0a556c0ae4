// Encodes a matrix as slices. In each kernel a warp takes one slice.
#include <bit>
#include <cub/device/device_scan.cuh>

#include "common/cuda/warp.cuh"
#include "csr_spmv/cuda/slices.cuh"

namespace torch_ops::csr_spmv {
namespace {

using Slice = Slices::Slice;
constexpr int kThreads = 256;
constexpr int kSampled = 17;

struct Survey {
  int largest;                // entries in a slice
  int widest;                 // from a slice's lowest column to its highest
  unsigned long long chunks;  // in every kSampled-th slice
};

// This lane's words of a slice, read from the CSR arrays.
struct Words {
  const Lists& m;
  int lanes;
  int first_entry, entries;  // of the slice
  int begin, end;            // of the lane

  __device__ Words(const Lists& m, int lanes, int64_t slice) : m(m), lanes(lanes) {
    const auto split = [&](int lane) {
      return static_cast<int>(m.splits[lesser((slice * kWarp + lane) / lanes, m.rows)]);
    };
    first_entry = split(0);
    entries = split(kWarp) - first_entry;
    begin = split(lane_id()) + lane_id() % lanes;
    end = split(lane_id() + lanes);
  }

  __device__ int count() const { return 1 + (end - begin + lanes - 1) / lanes; }

  __device__ uint32_t at(int w, int first_column) const {
    if (w == 0) return begin - lane_id() % lanes - first_entry;
    return w < count() ? m.index[begin + (w - 1) * lanes] - first_column : 0;
  }
};

// Slices with the same words have the same hash, and the first of them takes its bucket.
__global__ void survey_kernel(Lists m, Slices s, Slice* slices, unsigned* buckets, unsigned mask,
                              Survey* survey) {
  const int64_t n = global_thread_id() / kWarp;
  if (n > s.count) return;
  const Words words(m, s.lanes, n);
  const int count = words.entries <= kLargestSlice ? words.count() : 1;
  int low = std::numeric_limits<int>::max();
  int high = 0;
  for (int w = 1; w < count; ++w)
    low = min(low, static_cast<int>(words.at(w, 0))),
    high = max(high, static_cast<int>(words.at(w, 0)));
  high = cg::reduce(this_warp(), high, cg::greater<int>());
  low = min(high, cg::reduce(this_warp(), low, cg::less<int>()));
  uint64_t hash = lane_id();
  for (int w = 0; w < count; ++w)
    hash = (hash ^ hash >> 29 ^ uint64_t{words.at(w, low)} << 8) * 0x9e3779b97f4a7c15;
  const unsigned bucket =
      cg::reduce(this_warp(), static_cast<unsigned>(hash >> 32), cg::plus<unsigned>()) & mask;
  const int chunks = (cg::reduce(this_warp(), count, cg::greater<int>()) + kWords - 1) / kWords;
  if (lane_id() > 0) return;
  slices[n] = {words.first_entry, low, static_cast<int32_t>(bucket), chunks};
  if (n % kSampled == 0) atomicAdd(&survey->chunks, chunks);
  // Most of these would change nothing, and atomics on one address take turns.
  if (n < buckets[bucket]) atomicMin(&buckets[bucket], static_cast<unsigned>(n));
  if (words.entries > survey->largest) atomicMax(&survey->largest, words.entries);
  if (high - low > survey->widest) atomicMax(&survey->widest, high - low);
}

// owners[n] becomes the slice whose words slice n uses, and sizes[n] the chunks that it stores.
__global__ void share_kernel(Lists m, Slices s, const unsigned* buckets, int* owners, int* sizes) {
  const int64_t n = global_thread_id() / kWarp;
  if (n > s.count) return;
  const Slice slice = s.slices[n];
  const unsigned other = buckets[slice.pattern];
  const Words mine(m, s.lanes, n);
  const Words theirs(m, s.lanes, other);
  const int their_first = s.slices[other].first_column;
  bool same = other != n && mine.count() == theirs.count();
  for (int w = 0; same && w < mine.count(); ++w)
    same = mine.at(w, slice.first_column) == theirs.at(w, their_first);
  same = __all_sync(kAllLanes, same);
  if (lane_id() == 0) owners[n] = same ? other : n, sizes[n] = same ? 0 : slice.chunks;
}

template <class Word>
__global__ void write_kernel(Lists m, Slices s, const Slice* surveyed, const int* owners,
                             const int* starts) {
  const int64_t n = global_thread_id() / kWarp;
  if (n > s.count) return;
  Slice slice = surveyed[n];
  slice.pattern = starts[owners[n]];
  if (lane_id() == 0) const_cast<Slice*>(s.slices)[n] = slice;
  if (owners[n] != n || n == s.count) return;
  const Words words(m, s.lanes, n);
  for (int c = 0; c < slice.chunks; ++c) {
    Chunk<Word> chunk{};
    for (int w = 0; w < kWords; ++w) chunk.set(w, words.at(c * kWords + w, slice.first_column));
    static_cast<Chunk<Word>*>(
        const_cast<void*>(s.patterns))[int64_t{slice.pattern + c} * kWarp + lane_id()] = chunk;
  }
}

}  // namespace

Slices plan_slices(const CudaContext& context, const Context& lasting, const Lists& m) {
  // A lane takes up to four chunks, or one where there are too few rows to fill the GPU.
  Slices s{.lanes = 1};
  const auto slices_for = [&](int lanes) { return ceil_div(m.rows * lanes, kWarp); };
  while (s.lanes < kWarp &&
         m.entries >
             m.rows * s.lanes * (slices_for(s.lanes) < 16 * context.chip.multiprocessors ? 7 : 31))
    s.lanes *= 2;
  // With under one entry for each lane, the work would follow the rows and not the entries.
  if (m.entries < slices_for(s.lanes) * kWarp) return {};
  s.count = static_cast<int>(slices_for(s.lanes));

  const Grid grid{ceil_div(int64_t{s.count + 1} * kWarp, kThreads), kThreads};
  const unsigned mask = std::bit_ceil(2U * s.count) - 1;
  auto* surveyed = context.scratch<Slice>(s.count + 1);
  auto* buckets = context.scratch<unsigned>(mask + 1);
  auto* totals = context.scratch<Survey>(1);
  check_cuda(cudaMemsetAsync(buckets, 0xff, (mask + 1) * sizeof(unsigned), context.stream));
  check_cuda(cudaMemsetAsync(totals, 0, sizeof(Survey), context.stream));
  launch(context, survey_kernel, grid, m, s, surveyed, buckets, mask, totals);
  const Survey survey = fetch(context, totals);
  if (survey.largest > kLargestSlice) return {};
  // Every lane runs as long as its slice's longest, so uneven rows are better off as tiles. A small
  // matrix still gains, from needing one launch.
  const auto words = static_cast<int64_t>(survey.chunks) * kSampled * kWarp * kWords;
  const bool is_small = m.entries < 1 << 20;
  if (!is_small && 2 * words > 5 * (m.entries + int64_t{s.count} * kWarp)) return {};
  s.largest = survey.largest;
  s.wide = survey.widest > std::numeric_limits<uint16_t>::max();

  auto* owners = context.scratch<int>(s.count + 1);
  auto* starts = context.scratch<int>(s.count + 1);
  s.slices = surveyed;
  launch(context, share_kernel, grid, m, s, buckets, owners, starts);
  run_cub(context, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, starts, s.count + 1, context.stream);
  });
  const int64_t bytes =
      fetch(context, starts + s.count) * int64_t{kWarp * kWords} * (s.wide ? 4 : 2);
  // It has to move fewer bytes than CSR does.
  if (!is_small && bytes > 4 * (m.entries + m.rows)) return {};

  s.slices = lasting.scratch<Slice>(s.count + 1);
  s.patterns = lasting.allocate(bytes);
  launch(context, s.wide ? write_kernel<uint32_t> : write_kernel<uint16_t>, grid, m, s, surveyed,
         owners, starts);
  return s;
}

}  // namespace torch_ops::csr_spmv
