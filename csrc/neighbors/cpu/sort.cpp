// A radix sort from the top digit down. Each range takes its digit from the highest bits in which
// its own points differ, so an outlier or a tight cluster costs one more pass, and no precision.
#include "neighbors/cpu/sort.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>
#include <vector>

#include "common/cpu/parallel.h"
#include "neighbors/z_grid.h"

namespace torch_ops::neighbors {
namespace {

constexpr int kMaxDigitBits = 12;
constexpr int64_t kFewPoints = 10;           // are sorted by comparisons
constexpr int64_t kPointsPerPart = 1 << 13;  // the least that is worth a thread

// A few bits of each axis along which a box has any extent, interleaved.
template <class T>
class Digit {
 public:
  Digit(const Box<T>& box, int64_t points) {
    int axes = 0;
    for (int a = 0; a < 3; ++a) axes += box.low[a] != box.high[a] ? 1 : 0;
    if (axes == 0) return;
    const int wanted =
        lesser(static_cast<int>(std::bit_width<uint64_t>(points)) + 1, kMaxDigitBits);
    const int each = greater(wanted / axes, 1);
    bits_ = each * axes;
    grid_ = ZGrid<T>(box, each);

    int place = axes;
    for (int a = 0; a < 3; ++a) factor_[a] = box.low[a] != box.high[a] ? 1U << --place : 0;
    spread_[0] = 0;
    for (uint32_t value = 1; value < 1U << each; ++value)
      spread_[value] = static_cast<uint16_t>(spread_[value / 2] << axes | (value & 1));
  }

  // 1 if all the points coincide.
  int64_t values() const { return int64_t{1} << bits_; }

  uint32_t operator()(const Point<T>& point) const {
    uint32_t digit = 0;
    for (int a = 0; a < 3; ++a) digit += factor_[a] * spread_[grid_.cell(point, a)];
    return digit;
  }

 private:
  int bits_ = 0;
  ZGrid<T> grid_{};
  std::array<uint32_t, 3> factor_{};
  std::array<uint16_t, 1 << kMaxDigitBits> spread_;  // a value with room for the other axes' bits
};

template <class T>
struct Sorter {
  Point<T>* points;
  Point<T>* spare;
  uint16_t* digits;

  void sort_few(Row range) const {
    for (int64_t i = range.begin + 1; i < range.end; ++i) {
      const Point<T> point = points[i];
      int64_t at = i;
      for (; at > range.begin && ZOrder<T>{}(point, points[at - 1]); --at)
        points[at] = points[at - 1];
      points[at] = point;
    }
  }

  // One stable pass, with a thread for each of `parts`. It adds the ranges that are still unsorted.
  void split(Row range, int64_t parts, std::vector<Row>& unsorted) const {
    const auto each_part = [&](const auto& body) {
      if (parts == 1) return body(0, range);
      parallel_for(parts, 1, [&](int64_t n, int64_t /*end*/) { body(n, range.part(n, parts)); });
    };
    Box<T> box;
    std::mutex mutex;
    each_part([&](int64_t /*n*/, Row part) {
      const Box<T> own = bounds_of(points + part.begin, part.size());
      const std::scoped_lock lock(mutex);
      box = box.joined(own);
    });
    const Digit<T> digit(box, range.size());
    const int64_t values = digit.values();
    if (values == 1) return;

    std::vector<uint32_t> places(parts * values);
    each_part([&](int64_t n, Row part) {
      for (int64_t i = part.begin; i < part.end; ++i) {
        digits[i] = static_cast<uint16_t>(digit(points[i]));
        ++places[n * values + digits[i]];
        spare[i] = points[i];
      }
    });
    auto place = static_cast<uint32_t>(range.begin);
    for (int64_t value = 0; value < values; ++value) {
      const uint32_t first = place;
      for (int64_t n = 0; n < parts; ++n) place += std::exchange(places[n * values + value], place);
      if (place - first > 1) unsorted.push_back({first, place, true});
    }
    each_part([&](int64_t n, Row part) {
      for (int64_t i = part.begin; i < part.end; ++i)
        points[places[n * values + digits[i]]++] = spare[i];
    });
  }

  void sort_alone(std::vector<Row> unsorted) const {
    while (!unsorted.empty()) {
      const Row range = unsorted.back();
      unsorted.pop_back();
      range.size() <= kFewPoints ? sort_few(range) : split(range, 1, unsorted);
    }
  }
};

}  // namespace

template <class T>
void sort_clouds(const CpuContext& context, const Clouds& clouds, Point<T>* points) {
  const Sorter<T> sorter{points, context.scratch<Point<T>>(clouds.size),
                         context.scratch<uint16_t>(clouds.size)};
  std::vector<Row> unsorted;
  if (clouds.members.splits.data == nullptr) unsorted.push_back({0, clouds.size, true});
  for (int64_t n = 0; n < clouds.members.rows; ++n) unsorted.push_back(clouds.members.row(n));

  if (clouds.size <= kPointsPerPart / 4) return sorter.sort_alone(std::move(unsorted));

  // All threads share a range until it is too small to hold up the others.
  const int64_t threads = thread_count();
  const int64_t share = greater(clouds.size / (4 * threads), kPointsPerPart / 4);
  std::vector<Row> small;
  while (!unsorted.empty()) {
    const Row range = unsorted.back();
    unsorted.pop_back();
    if (range.size() <= share) {
      small.push_back(range);
    } else {
      sorter.split(range, std::clamp<int64_t>(range.size() / kPointsPerPart, 1, threads), unsorted);
    }
  }
  const auto count = static_cast<int64_t>(small.size());
  parallel_for(count, greater<int64_t>(count / (16 * threads), 1), [&](int64_t begin, int64_t end) {
    sorter.sort_alone({small.begin() + begin, small.begin() + end});
  });
}

template void sort_clouds(const CpuContext&, const Clouds&, Point<float>*);
template void sort_clouds(const CpuContext&, const Clouds&, Point<double>*);

}  // namespace torch_ops::neighbors
