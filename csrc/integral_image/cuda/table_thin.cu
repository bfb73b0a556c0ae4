// The image is turned so that its rows are the long side. A warp takes a piece of all the rows, and
// lane l the columns l, l + 32, ... of it. What lies left of each piece is the integral image of
// the pieces' sums, which is the same problem at 1/512 of the size.
#include "common/cuda/warp.cuh"
#include "integral_image/cuda/table_thin.h"
#include "integral_image/pixels.h"

namespace torch_ops::integral_image {
namespace {

constexpr int kWarps = 4;
constexpr int kSteps = 16;
constexpr int kPiece = kSteps * kWarp;

struct Piece {
  int64_t image;
  int64_t number;
  int64_t x;    // this lane's first column
  int columns;  // from there to the piece's end

  __device__ Piece(const TableParams& p, int64_t pieces)
      : image(global_thread_id() / kWarp / pieces),
        number(global_thread_id() / kWarp - image * pieces),
        x(number * kPiece + lane_id()),
        columns(static_cast<int>(lesser<int64_t>(kPiece, p.image.width - number * kPiece)) -
                lane_id()) {}

  __device__ bool is_whole() const { return columns + lane_id() == kPiece; }

  template <class Pixel, class S>
  __device__ void add_row(const TableParams& p, int64_t y, S (&sums)[kSteps]) const {
    const Pixel* first = p.image.at<const Pixel>(image, y, x);
    const auto add = [&](int64_t stride, int count) {
      Pixel pixels[kSteps];
#pragma unroll
      for (int s = 0; s < kSteps; ++s)
        pixels[s] = s * kWarp < count ? first[s * kWarp * stride] : Pixel{};
      __syncwarp();  // keeps the compiler from waiting for each load before it starts the next
#pragma unroll
      for (int s = 0; s < kSteps; ++s) sums[s] += pixel_value<S>(pixels[s], p.squared);
    };
    if (is_whole() && p.image.column_stride == 1) return add(1, kPiece);
    add(p.image.column_stride, columns);
  }
};

// A piece's prefix sums. In shared memory each lane takes kSteps adjacent columns, so that the warp
// needs only one scan.
template <class S>
struct PieceScan {
  S sums[kWarp][kSteps + 1];

  __device__ S& at(int s) {
    return sums[s * (kWarp / kSteps) + lane_id() / kSteps][lane_id() % kSteps];
  }

  __device__ void run(const S (&columns)[kSteps], S before) {
    __syncwarp();
#pragma unroll
    for (int s = 0; s < kSteps; ++s) at(s) = columns[s];
    __syncwarp();
    S own[kSteps];
#pragma unroll
    for (int s = 0; s < kSteps; ++s)
      own[s] = s > 0 ? own[s - 1] + sums[lane_id()][s] : sums[lane_id()][s];
    const S others = __shfl_up_sync(kAllLanes, scan_lanes(own[kSteps - 1], lane_id()), 1);
    if (lane_id() > 0) before += others;
#pragma unroll
    for (int s = 0; s < kSteps; ++s) sums[lane_id()][s] = before + own[s];
    __syncwarp();
  }
};

// sums: [batch, height, pieces]
template <class Pixel, class S>
__global__ void __launch_bounds__(kWarps* kWarp)
    piece_sums_kernel(const __grid_constant__ TableParams p, int64_t pieces, S* sums) {
  const Piece piece(p, pieces);
  if (piece.image >= p.image.batch) return;
  for (int64_t y = 0; y < p.image.height; ++y) {
    S values[kSteps] = {};
    piece.add_row<Pixel>(p, y, values);
    S sum = 0;
    for (const S value : values) sum += value;
    sum = cg::reduce(this_warp(), sum, cg::plus<S>());
    if (lane_id() == 0) sums[(piece.image * p.image.height + y) * pieces + piece.number] = sum;
  }
}

// left: the table of those sums
template <class Pixel, class Entry>
__global__ void __launch_bounds__(kWarps* kWarp)
    pieces_kernel(const __grid_constant__ TableParams p, int64_t pieces, const Sum<Entry>* left) {
  using S = Sum<Entry>;
  const Piece piece(p, pieces);
  if (piece.image >= p.image.batch) return;
  __shared__ PieceScan<S> scans[kWarps];
  PieceScan<S>& scan = scans[threadIdx.x / kWarp];
  S columns[kSteps] = {};
  for (int64_t y = p.pad ? -1 : 0; y < p.image.height; ++y) {
    S before = 0;
    if (y >= 0) {
      if (piece.number > 0)
        before = left[(piece.image * p.image.height + y) * pieces + piece.number - 1];
      piece.add_row<Pixel>(p, y, columns);
    }
    Entry* out = p.table.at<Entry>(piece.image, y, piece.x);
    if (p.pad && piece.x == 0) out[-p.table.column_stride] = 0;
    scan.run(columns, before);
#pragma unroll
    for (int s = 0; s < kSteps; ++s, out += kWarp * p.table.column_stride) {
      if (s * kWarp < piece.columns) *out = static_cast<Entry>(scan.at(s));
    }
  }
}

}  // namespace

void build_thin_table(const CudaContext& context, const TableParams& params) {
  TableParams p = params;
  if (p.image.height > p.image.width)
    p.image = p.image.transposed(), p.table = p.table.transposed();
  const int64_t pieces = ceil_div(p.image.width, kPiece);
  const Grid grid{ceil_div(p.image.batch * pieces, kWarps), kWarps * kWarp};
  dispatch_table(p, [&]<class Pixel, class Entry>(Pixel, Entry) {
    using S = Sum<Entry>;
    Images<void*> left{};
    if (pieces > 1) {
      const auto sums = scratch_images<S>(context, p.image.batch, p.image.height, pieces);
      left = scratch_images<S>(context, p.image.batch, p.image.height, pieces);
      launch(context, piece_sums_kernel<Pixel, S>, grid, p, pieces, static_cast<S*>(sums.data));
      build_thin_table(context, {sums.readable(), left, false, false});
    }
    launch(context, pieces_kernel<Pixel, Entry>, grid, p, pieces, static_cast<const S*>(left.data));
  });
}

}  // namespace torch_ops::integral_image
