// A thread takes a band of rows. It keeps each column's sum down to the current row, and a row of
// the table is the prefix sum of those, made one SIMD register at a time.
//
// The sums above each band come from a first pass that adds in the same order, so a table's bits do
// not depend on the number of threads.
#include <algorithm>
#include <vector>

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "integral_image/pixels.h"

namespace torch_ops::integral_image {
namespace {

constexpr int64_t kGrain = 1 << 16;  // pixels

template <class S>
struct Simd {
  static constexpr int kLanes = 32 / sizeof(S);
  using Lanes = UnalignedSimd<S, 32 / sizeof(S)>;

  static Lanes prefix_sums(Lanes v) {
    if constexpr (kLanes == 4) {
      v += Lanes{0, v[0], 0, v[2]};
      return v + Lanes{0, 0, v[1], v[1]};
    } else {
      v += Lanes{0, v[0], v[1], v[2], 0, v[4], v[5], v[6]};
      v += Lanes{0, 0, v[0], v[1], 0, 0, v[4], v[5]};
      return v + Lanes{0, 0, 0, 0, v[3], v[3], v[3], v[3]};
    }
  }
};

template <class Pixel, class S>
void add_row(const Pixel* __restrict pixels, int64_t count, bool squared, S* __restrict columns) {
  if (squared) {
    for (int64_t x = 0; x < count; ++x) columns[x] += pixel_value<S>(pixels[x], true);
  } else {
    for (int64_t x = 0; x < count; ++x) columns[x] += pixel_value<S>(pixels[x], false);
  }
}

// Adds a row of pixels and writes the table's row, a few cache lines at a time, so that reading and
// writing memory overlap.
template <class Pixel, class S, class Entry>
void write_row(const Pixel* pixels, int64_t count, bool squared, S* __restrict columns,
               Entry* __restrict out) {
  using Lanes = typename Simd<S>::Lanes;
  constexpr int kLanes = Simd<S>::kLanes;
  constexpr int kStep = 32;
  Lanes before{};
  const auto write_lanes = [&](int64_t x) {
    const Lanes own = Simd<S>::prefix_sums(*reinterpret_cast<const Lanes*>(columns + x));
    const Lanes sums = before + own;
    for (int l = 0; l < kLanes; ++l) out[x + l] = static_cast<Entry>(sums[l]);
    before += own[kLanes - 1];
  };
  int64_t x = 0;
  for (; x + kStep <= count; x += kStep) {
    __builtin_prefetch(pixels + x + 16 * kStep);
    add_row(pixels + x, kStep, squared, columns + x);
    for (int i = 0; i < kStep; i += kLanes) write_lanes(x + i);
  }
  add_row(pixels + x, count - x, squared, columns + x);
  for (; x + kLanes <= count; x += kLanes) write_lanes(x);
  for (S sum = before[0]; x < count; ++x) out[x] = static_cast<Entry>(sum += columns[x]);
}

// [batch, bands - 1, width]: each column's sum above the bands after the first.
template <class Pixel, class S>
const S* sums_above(const CpuContext& context, const TableParams& p, int64_t bands, int64_t rows) {
  const int64_t width = p.image.width;
  const int64_t strip = std::clamp<int64_t>(ceil_div(width, 64 * bands) * 64, 256, 4096);
  const int64_t strips = ceil_div(width, strip);
  S* above = context.scratch<S>(p.image.batch * (bands - 1) * width);
  parallel_for(p.image.batch * strips, 1, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      const int64_t b = n / strips;
      const int64_t left = n % strips * strip;
      std::vector<S> columns(std::min(strip, width - left));
      for (int64_t band = 0; band + 1 < bands; ++band) {
        for (int64_t y = band * rows; y < (band + 1) * rows; ++y) {
          add_row(p.image.at<const Pixel>(b, y, left), std::ssize(columns), p.squared,
                  columns.data());
        }
        std::copy(columns.begin(), columns.end(), above + (b * (bands - 1) + band) * width + left);
      }
    }
  });
  return above;
}

template <class Pixel, class Entry>
void build_bands(const CpuContext& context, const TableParams& p) {
  using S = Sum<Entry>;
  const int64_t width = p.image.width;
  const int64_t height = p.image.height;
  const int64_t wanted = p.image.batch >= 4 * int64_t{thread_count()} ? 1 : thread_count();
  const int64_t rows = std::max(ceil_div(height, wanted), ceil_div(kGrain, width));
  const int64_t bands = ceil_div(height, rows);
  const S* above = bands > 1 ? sums_above<Pixel, S>(context, p, bands, rows) : nullptr;

  const int64_t grain = ceil_div(kGrain, std::min(rows, height) * width);
  parallel_for(p.image.batch * bands, grain, [&](int64_t begin, int64_t end) {
    std::vector<S> columns(width);
    for (int64_t n = begin; n < end; ++n) {
      const int64_t b = n / bands;
      const int64_t top = n % bands * rows;
      if (top > 0) {
        std::copy_n(above + (n - b - 1) * width, width, columns.begin());
      } else {
        std::fill(columns.begin(), columns.end(), 0);
        if (p.pad) std::fill_n(p.table.at<Entry>(b, -1, -1), width + 1, 0);
      }
      for (int64_t y = top; y < std::min(top + rows, height); ++y) {
        auto* out = p.table.at<Entry>(b, y, 0);
        if (p.pad) out[-1] = 0;
        write_row(p.image.at<const Pixel>(b, y, 0), width, p.squared, columns.data(), out);
      }
    }
  });
}

}  // namespace

void build_table(const CpuContext& context, const TableParams& p, const TablePlan& /*plan*/) {
  dispatch_table(
      p, [&]<class Pixel, class Entry>(Pixel, Entry) { build_bands<Pixel, Entry>(context, p); });
}

}  // namespace torch_ops::integral_image
