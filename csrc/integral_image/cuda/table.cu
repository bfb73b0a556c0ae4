// One pass that reads the image once and writes the table once. A block takes a tile with as many
// columns as it has threads, and
//   1. sums along the tile's rows into shared memory, eight pixels to a thread;
//   2. learns each row's sum left of the tile, from the chain of tiles across;
//   3. learns the table's row above the tile, from the chain of tiles down;
//   4. sums down the columns and stores, one column to a thread, so any pitch is coalesced.
//
// A float32 entry takes at most 16 roundings of float32 (9.5e-7), whatever the image's size: 1 for
// a square, 9 in step 1, and 6 in step 4. All longer sums are float64.
#include "common/cuda/warp.cuh"
#include "integral_image/cuda/chains.cuh"
#include "integral_image/cuda/run_reader.cuh"
#include "integral_image/cuda/table_thin.h"
#include "integral_image/pixels.h"

namespace torch_ops::integral_image {
namespace {

static_assert(kRun == kTileRun);
constexpr int kGroup = 4;  // rows that are summed in the table's own type

template <class S>
struct Tiling {
  Chains<S> across;  // one lane for each row of a tile
  Chains<S> down;    // one lane for each column
  Span span;
  bool realign;
};

// Local is the type of the sums along a tile's row.
template <class Pixel, class Local, class Entry>
struct Tile {
  using S = Sum<Entry>;
  static constexpr int kChunk = 16 / sizeof(Local);

  const TableParams& p;
  int64_t image;
  int64_t top;
  int64_t left;
  int rows;         // those in the image
  Local* prefixes;  // [rows, columns], swizzled
  Entry* before;    // [rows], the sums left of the tile
  Entry* swaps;     // [2, kGroup, columns], for store_realigned

  // Swaps the 16-byte chunks within each 128 bytes, so that neither the stores of whole runs nor
  // the loads of single columns meet in a bank.
  __device__ static int swizzled(int column) {
    return column ^ (column / kChunk / 8 % (kRun / kChunk) * kChunk);
  }

  __device__ Entry prefix(int row, int column) const {
    return prefixes[row * blockDim.x + swizzled(column)];
  }

  // The block covers kRun rows at a step.
  __device__ void sum_rows(const Span& span) const {
    constexpr int kInFlight = sizeof(Pixel) == 8                        ? 2
                              : sizeof(Pixel) == 1 && sizeof(Local) < 8 ? 8
                                                                        : 4;
    const int lanes = blockDim.x / kRun;
    const int rank = threadIdx.x & (lanes - 1);
    const int row = threadIdx.x / lanes;
    const int64_t x = left + rank * kRun;
    const RunReader<Pixel> reader(p.image.at<const Pixel>(image, top + row, x), p.image.row_stride,
                                  x < p.image.width ? (rows - row + kRun - 1) / kRun : 0, span);
    for (int first = 0; first * kRun < rows; first += kInFlight) {
      typename RunReader<Pixel>::Fetched fetched[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) fetched[i] = reader.fetch(first + i);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int n = first + i;
        if (n * kRun < rows) sum_run(reader.pixels(n, fetched[i]), n * kRun + row, rank);
      }
    }
  }

  __device__ void sum_run(const Pack<Pixel, kRun>& pixels, int row, int rank) const {
    using Work = decltype(+Local{});
    Work sums[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      sums[i] = pixel_value<Work>(pixels.at[i], sizeof(Local) > 2 && p.squared);
#pragma unroll
    for (int half = 1; half < kRun; half *= 2) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if ((i & half) != 0) sums[i] += sums[(i & -half) - 1];
      }
    }
    Work others = __shfl_up_sync(kAllLanes, scan_lanes(sums[kRun - 1], rank), 1);
    if (rank == 0) others = 0;
#pragma unroll
    for (int first = 0; first < kRun; first += kChunk) {
      Pack<Local, kChunk> chunk;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) chunk.at[i] = static_cast<Local>(others + sums[first + i]);
      *reinterpret_cast<Pack<Local, kChunk>*>(prefixes + row * blockDim.x +
                                              swizzled(rank * kRun + first)) = chunk;
    }
  }

  __device__ S column_total() const {
    S total = 0;
#pragma unroll 4
    for (int first = 0; first < rows; first += kGroup) {
      Entry group = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) group += prefix(first + i, threadIdx.x);
      total += group;
    }
    return total;
  }

  // This thread's entries of kGroup rows. `above` moves down past them.
  __device__ Pack<Entry, kGroup> next_entries(int first, S& above) const {
    Pack<Entry, kGroup> entries = *reinterpret_cast<const Pack<Entry, kGroup>*>(before + first);
    const auto base = static_cast<Entry>(above);
    Entry group = 0;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      group += prefix(first + i, threadIdx.x) + entries.at[i];
      entries.at[i] = base + group;
    }
    above += group;
    return entries;
  }

  // Calls store(first, count) for each group of rows. Whole groups need no test for each row.
  template <class Store>
  __device__ void for_each_group(const Store& store) const {
    int first = 0;
#pragma unroll 2
    for (; first + kGroup <= rows; first += kGroup) store(first, kGroup);
    if (first < rows) store(first, rows - first);
  }

  __device__ void store_column(S above) const {
    Entry* out = p.table.at<Entry>(image, top, left + threadIdx.x);
    for_each_group([&](int first, int count) {
      const auto entries = next_entries(first, above);
#pragma unroll
      for (int i = 0; i < kGroup; ++i, out += p.table.row_stride) {
        if (i < count) *out = entries.at[i];
      }
    });
  }

  // Where rows do not start on a sector, each warp would write two partial ones, which are slow.
  // So the threads swap entries until their warps lie on the lines of memory.
  __device__ void store_realigned(S above) const {
    const int columns = static_cast<int>(lesser<int64_t>(blockDim.x, p.image.width - left));
    Entry* out = p.table.at<Entry>(image, top, left);
    for_each_group([&](int first, int count) {
      const auto entries = next_entries(first, above);
      Entry* swap = swaps + first % (2 * kGroup) * blockDim.x;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) swap[i * blockDim.x + threadIdx.x] = entries.at[i];
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kGroup; ++i, out += p.table.row_stride) {
        const unsigned shift =
            static_cast<unsigned>(reinterpret_cast<uintptr_t>(out)) % 128 / sizeof(Entry);
        const int x = (threadIdx.x - shift) & (blockDim.x - 1);
        if (i < count && x < columns) out[x] = swap[i * blockDim.x + x];
      }
    });
  }

  __device__ void store_padding_column() const {
    for (int y = threadIdx.x - (top == 0); y < rows; y += blockDim.x)
      *p.table.at<Entry>(image, top + y, -1) = 0;
  }
};

template <class Pixel, class Local, class Entry>
__global__ void __launch_bounds__(kWidest, 3)
    tiles_kernel(const __grid_constant__ TableParams p,
                 const __grid_constant__ Tiling<Sum<Entry>> t) {
  using S = Sum<Entry>;
  extern __shared__ Pack<uint64_t, 4> shared[];
  const unsigned band = blockIdx.x / t.across.length;
  const unsigned image = band / t.down.length;
  const unsigned x = blockIdx.x - band * t.across.length;
  const unsigned y = band - image * t.down.length;
  const int64_t top = int64_t{y} * t.across.lanes;
  const int me = threadIdx.x;
  auto* prefixes = reinterpret_cast<Local*>(shared);
  auto* before = reinterpret_cast<Entry*>(prefixes + t.across.lanes * blockDim.x);
  const Tile<Pixel, Local, Entry> tile{
      p,
      image,
      top,
      int64_t{x} * blockDim.x,
      static_cast<int>(lesser<int64_t>(t.across.lanes, p.image.height - top)),
      prefixes,
      before,
      before + t.across.lanes};

  tile.sum_rows(t.span);
  block::fill(before, t.across.lanes, Entry{0});
  __syncthreads();

  // A tile with others beside it has no more rows than threads.
  const bool has_row = t.across.length > 1 && me < tile.rows;
  const S row_total = has_row ? tile.prefix(me, blockDim.x - 1) : 0;
  if (has_row) t.across.offer(band, x, me, row_total);
  const bool is_last = y + 1 == t.down.length;
  S total = is_last ? 0 : tile.column_total();
  if (x > 0) {
    const S outside = has_row ? t.across.before(band, x, me, row_total) : 0;
    if (has_row) before[me] = static_cast<Entry>(outside);
    total += block::reduce(outside, cg::plus<S>());
  }

  if (p.pad && x == 0) tile.store_padding_column();
  const bool has_column = tile.left + me < p.image.width;
  S above = 0;
  if (has_column) {
    const int64_t strip = int64_t{image} * t.across.length + x;
    t.down.offer(strip, y, me, total);
    above = t.down.before(strip, y, me, total);
    if (p.pad && y == 0) *p.table.at<Entry>(image, -1, tile.left + me) = 0;
  }
  if (sizeof(Local) == 2 && t.realign) {
    tile.store_realigned(above);
  } else if (has_column) {
    tile.store_column(above);
  }
}

template <class Pixel, class Local, class Entry>
void build_tiles(const CudaContext& context, const TableParams& p, const TablePlan& plan) {
  using S = Sum<Entry>;
  const auto& image = p.image;
  const int rows = plan.rows, columns = plan.columns;
  const auto across = static_cast<unsigned>(ceil_div(image.width, columns));
  const auto down = static_cast<unsigned>(ceil_div(image.height, rows));
  // It pays only where the stores are nearly all the traffic.
  const bool realign = sizeof(Local) == 2 &&
                       (p.pad || p.table.row_stride * sizeof(Entry) % 32 != 0) && across * down > 1;
  // Groups follow each other in time, so they are longer where fewer chains run side by side.
  Tiling<S> t{
      .across = {.length = across, .lanes = rows, .group = 32},
      .down = {.length = down, .lanes = columns, .group = across >= 8 ? 16U : 32U},
      .span = {reinterpret_cast<uintptr_t>(image.data),
               reinterpret_cast<uintptr_t>(
                   image.at<const Pixel>(image.batch - 1, image.height - 1, image.width - 1) + 1)},
      .realign = realign};

  const int64_t slots_across = t.across.slots_for(image.batch * down);
  const int64_t slots = slots_across + t.down.slots_for(image.batch * across);
  if (slots > 0) {
    const int64_t bytes = slots * (sizeof(S) + 1);
    void* memory = context.allocate(bytes);
    check_cuda(cudaMemsetAsync(memory, kEmptyByte, bytes, context.stream));
    t.across.slots = static_cast<Bits<S>*>(memory);
    t.down.slots = t.across.slots + slots_across;
    t.across.escapes = static_cast<uint8_t*>(memory) + slots * sizeof(S);
    t.down.escapes = t.across.escapes + slots_across;
  }
  launch(context, tiles_kernel<Pixel, Local, Entry>,
         {image.batch * down * across, columns,
          rows * (columns * sizeof(Local) + sizeof(Entry)) +
              (realign ? 2 * kGroup * columns * sizeof(Entry) : 0)},
         p, t);
}

}  // namespace

void build_table(const CudaContext& context, const TableParams& p, const TablePlan& plan) {
  if (plan.choice.kernel == TableKernel::Thin) return build_thin_table(context, p);
  dispatch_table(p, [&]<class Pixel, class Entry>(Pixel, Entry) {
    if constexpr (std::is_same_v<Pixel, uint8_t> && std::is_integral_v<Entry>) {
      if (plan.has_short_sums) return build_tiles<Pixel, uint16_t, Entry>(context, p, plan);
    }
    build_tiles<Pixel, Entry, Entry>(context, p, plan);
  });
}

}  // namespace torch_ops::integral_image
