// Products on any GPU. Hopper uses them for what products_wgmma.cu does not take, such as few rows
// of a. Operands go from global memory straight into registers, 64 bytes of each row of b at a
// step.
//
// A warp takes 16 kB rows of b by 8 kA rows of a. With kB = 1, the four warps of a block share it
// and deal out the steps, which keeps enough of b in flight. Otherwise they take two by two tiles,
// and share their rows through L1.
#include "quantized/cuda/epilogue.cuh"
#include "quantized/cuda/words.cuh"

namespace torch_ops::quantized {
namespace {

constexpr int kWarps = 4;

// Total is int32, or the type of b's scales if there are groups. kZeroPoints is for groups too.
template <MmaKind kKind, bool kNibbles, class Total, int kB, int kA, bool kZeroPoints = false>
struct WarpTile {
  static constexpr bool kGrouped = !std::is_integral_v<Total>;
  static constexpr int kParts = kNibbles ? 2 : 1;

  struct Step {
    Words b[2 * kB];
    Words a[kB > 1 ? kA : 1][kParts];  // few rows of a stay in L1, and are loaded as they are used
    Total scales[2 * kB];
  };

  const AlignedProducts& p;
  int64_t m, n;
  unsigned steps_in_group;
  Total totals[kB][kA][4] = {};

  // Rows past the end repeat the last one, and are never stored.
  __device__ int64_t b_row(int i) const { return lesser(n + 8 * i + lane_id() / 4, p.b.rows - 1); }
  __device__ int64_t a_row(int offset) const { return lesser(m + offset, p.a.rows - 1); }

  __device__ Step load(unsigned step) const {
    const int64_t at = int64_t{step} * 64 + lane_id() % 4 * 16;
    const bool exists = int64_t{step} * 64 < p.b_bytes;
    const unsigned group = !kGrouped || steps_in_group == 1 ? step : step / steps_in_group;
    const PerRow& scale = p.out.b_scale;
    Step s;
#pragma unroll
    for (int i = 0; i < 2 * kB; ++i) {
      s.b[i] = load_words(p.b.data + b_row(i) * p.b.stride, at, p.b_bytes);
      if constexpr (kGrouped) {
        const Total* scales = static_cast<const Total*>(scale.data) + b_row(i) * scale.row_stride;
        s.scales[i] = exists ? scales[group * scale.group_stride] : 0;
      }
    }
#pragma unroll
    for (int j = 0; j < (kB > 1 ? kA : 0); ++j) load_a(step, j, s.a[j]);
    return s;
  }

  __device__ void load_a(unsigned step, int j, Words (&a)[kParts]) const {
    const uint8_t* row = p.a.data + a_row(j * 8 + lane_id() / 4) * p.a.stride;
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      a[part] = load_words(row, kParts * (int64_t{step} * 64 + lane_id() % 4 * 16) + part * 16,
                           p.a_bytes);
  }

  // The bytes of a that go with the low or the high nibbles: the even or the odd ones.
  __device__ static Words matching(const Words* a, int part) {
    Words out;
#pragma unroll
    for (int w = 0; w < 4; ++w)
      out.at[w] = __byte_perm(a[w / 2 % kParts].at[w % 2 * 2], a[w / 2 % kParts].at[w % 2 * 2 + 1],
                              part == 0 ? 0x6420 : 0x7531);
    return out;
  }

  __device__ void add(const Step& s, unsigned step) {
    Words a[kA][kParts];
#pragma unroll
    for (int j = 0; j < kA; ++j) {
      Words late[kParts];
      if (kB == 1) load_a(step, j, late);
      const Words* loaded = kB == 1 ? late : s.a[kB == 1 ? 0 : j];
      for (int part = 0; part < kParts; ++part)
        a[j][part] = kNibbles ? matching(loaded, part) : loaded[0];
    }
#pragma unroll
    for (int i = 0; i < kB; ++i) {
      Words b[2][kParts];
#pragma unroll
      for (int h = 0; h < 2 * kParts; ++h)
        b[h / kParts][h % kParts] =
            kNibbles ? widened(s.b[2 * i + h / kParts], h % kParts, p.b.is_signed)
                     : s.b[2 * i + h / kParts];
#pragma unroll
      for (int j = 0; j < kA; ++j) {
        if constexpr (kGrouped) {
          int32_t sums[4] = {};
          for (int part = 0; part < kParts; ++part)
            mma<kKind>(sums, b[0][part], b[1][part], a[j][part]);
          if constexpr (kZeroPoints) remove_zero_points(sums, b, a[j], i, j, step);
#pragma unroll
          for (int at = 0; at < 4; ++at)
            totals[i][j][at] += static_cast<Total>(sums[at]) * s.scales[2 * i + at / 2];
        } else {
          for (int part = 0; part < kParts; ++part)
            mma<kKind>(totals[i][j], b[0][part], b[1][part], a[j][part]);
        }
      }
    }
  }

  // The rows' own sums are their products with ones.
  __device__ void remove_zero_points(int32_t (&sums)[4], const Words (&b)[2][kParts],
                                     const Words (&a)[kParts], int i, int j, unsigned step) const {
    if (int64_t{step} * 64 >= p.b_bytes) return;
    constexpr Words kOnes{0x01010101, 0x01010101, 0x01010101, 0x01010101};
    int32_t a_sums[4] = {};
    int32_t b_sums[4] = {};
    for (int part = 0; part < kParts; ++part) {
      mma<kKind>(a_sums, kOnes, kOnes, a[part]);
      mma<kKind>(b_sums, b[0][part], b[1][part], kOnes);
    }
    const int64_t group = step / steps_in_group;
    const int64_t left =
        lesser(p.group, p.length - group * p.group) - int64_t{step % steps_in_group} * kNibbleStep;
    const int length = left < 0 ? 0 : left < kNibbleStep ? static_cast<int>(left) : kNibbleStep;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int a_zero = p.a.zero_point(a_row(8 * j + lane_id() % 4 * 2 + at % 2), 0);
      const int b_zero = p.b.zero_point(b_row(2 * i + at / 2), group);
      sums[at] -= a_zero * (b_sums[at] - length * b_zero) + b_zero * a_sums[at];
    }
  }
};

template <MmaKind kKind, bool kNibbles, class Total, int kB, int kA, bool kZeroPoints = false>
__global__ void __launch_bounds__(kWarps* kWarp, kB > 1                  ? 2
                                                 : kA > 1 || kZeroPoints ? 4
                                                                         : 7)
    mma_kernel(const __grid_constant__ AlignedProducts p, unsigned down, unsigned steps_in_group) {
  constexpr bool kShares = kB == 1;
  constexpr int kSide = kShares ? 1 : 2;
  constexpr int kInFlight = kShares ? 4 : 2;
  using Tile = WarpTile<kKind, kNibbles, Total, kB, kA, kZeroPoints>;
  __shared__ Pack<Total, 4> staged[kWarps][8 * kA][4 * kB + 1];
  const int warp = threadIdx.x / kWarp;
  Tile tile{p, (int64_t{blockIdx.x % down} * kSide + warp % kSide) * 8 * kA,
            (int64_t{blockIdx.x / down} * kSide + warp / 2 % kSide) * 16 * kB, steps_in_group};

  const auto steps = static_cast<unsigned>(ceil_div(p.b_bytes, 64));
  for (unsigned first = kShares ? warp * kInFlight : 0; first < steps;
       first += (kShares ? kWarps : 1) * kInFlight) {
    typename Tile::Step loaded[kInFlight];
#pragma unroll
    for (int s = 0; s < kInFlight; ++s) loaded[s] = tile.load(first + s);
    __syncwarp();  // keeps the loads ahead of their uses
#pragma unroll
    for (int s = 0; s < kInFlight; ++s) tile.add(loaded[s], first + s);
  }

#pragma unroll
  for (int at = 0; at < kB * kA * 4; ++at) {
    const int column = at / 4 / kA * 16 + at / 2 % 2 * 8 + lane_id() / 4;
    staged[warp][at / 4 % kA * 8 + lane_id() % 4 * 2 + at % 2][column / 4].at[column % 4] =
        tile.totals[at / 4 / kA][at / 4 % kA][at % 4];
  }
  __syncthreads();
  if (kShares && warp > 0) return;
  const int quad = lane_id() % (4 * kB);
  const int64_t n = tile.n + 4 * quad;
  constexpr int kRowStep = kWarp / (4 * kB);
  const int top = lane_id() / (4 * kB);
  const auto sums = [&](int i) {
    Pack<Total, 4> total = staged[warp][top + i * kRowStep][quad];
#pragma unroll
    for (int at = 4; at < (kShares ? 4 * kWarps : 4); ++at)
      total.at[at % 4] += staged[at / 4][top + i * kRowStep][quad].at[at % 4];
    return total;
  };
  FourColumns<Total>(p, n).template store_rows<kA * kB>(tile.m + top, kRowStep, sums);
}

template <MmaKind kKind, bool kNibbles, class Total, int kB, int kA, bool kZeroPoints = false>
void run(const CudaContext& context, const AlignedProducts& p) {
  constexpr int kSide = kB == 1 ? 1 : 2;
  const int64_t down = ceil_div(p.a.rows, 8 * kA * kSide);
  launch(context, mma_kernel<kKind, kNibbles, Total, kB, kA, kZeroPoints>,
         {down * ceil_div(p.b.rows, 16 * kB * kSide), kWarps * kWarp}, p, down,
         ceil_div(p.group, kNibbleStep));
}

}  // namespace

void mma_products(const CudaContext& context, const AlignedProducts& p, Kernel kernel) {
  dispatch_kind(p.kind(), [&]<MmaKind kKind>(std::integral_constant<MmaKind, kKind>) {
    const auto choose = [&]<class Total>(Total) {
      constexpr bool kGrouped = !std::is_integral_v<Total>;
      if (kernel == Kernel::MmaLarge)
        return run<kKind, kGrouped, Total, kGrouped ? 2 : 4, 4>(context, p);
      if (kernel == Kernel::MmaMedium) return run<kKind, kGrouped, Total, 1, 4>(context, p);
      run<kKind, kGrouped, Total, 1, 1>(context, p);
    };
    if (p.b.bits != 4) return choose(int32_t{});
    if constexpr (kKind == MmaKind::SignedSigned || kKind == MmaKind::UnsignedSigned) {
      if (p.group == 0) return run<kKind, true, int32_t, 1, 1>(context, p);
      if (p.out.wide) return run<kKind, true, double, 1, 1, true>(context, p);
      if (p.a.zero_points.data != nullptr || p.b.zero_points.data != nullptr)
        return run<kKind, true, float, 1, 2, true>(context, p);
      choose(float{});
    }
  });
}

}  // namespace torch_ops::quantized
