// Sums over boxes and their adjoint, one box at a time, on either device.
#pragma once

#include "integral_image/pixels.h"

namespace torch_ops::integral_image {

// Bit 0 of a corner's number picks x2 over x1, and bit 1 y2 over y1.
struct BoxCorners {
  int64_t image;
  int64_t x1, y1, x2, y2;
  bool inside;

  TORCH_OPS_HD BoxCorners(const Boxes& boxes, int64_t n) : image(n / boxes.count) {
    const int64_t first = 4 * (n + image * (boxes.batch_stride - boxes.count));
    x1 = boxes.corners[first], y1 = boxes.corners[first + 1];
    x2 = boxes.corners[first + 2], y2 = boxes.corners[first + 3];
    inside = lesser(lesser(x1, x2), lesser(y1, y2)) >= 0 &&
             greater(x1, x2) <= boxes.width - boxes.padding &&
             greater(y1, y2) <= boxes.height - boxes.padding;
    if (inside) x1 += boxes.padding, y1 += boxes.padding, x2 += boxes.padding, y2 += boxes.padding;
  }

  // The entry of the table, which is inclusive. Only a corner that counts has one.
  TORCH_OPS_HD int64_t column(int corner) const { return ((corner & 1) != 0 ? x2 : x1) - 1; }
  TORCH_OPS_HD int64_t row(int corner) const { return ((corner & 2) != 0 ? y2 : y1) - 1; }
  TORCH_OPS_HD bool counts(int corner) const {
    return inside && x1 < x2 && y1 < y2 && column(corner) >= 0 && row(corner) >= 0;
  }
};

template <class T>
struct SumBox {
  BoxSumParams p;

  TORCH_OPS_HD void operator()(int64_t n) const {
    using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
    const BoxCorners box(p.boxes, n);
    const auto entry = [&](int c) {
      return static_cast<Wide>(
          box.counts(c) ? *p.table.at<const T>(box.image, box.row(c), box.column(c)) : 0);
    };
    const auto sum = static_cast<T>((entry(3) - entry(2)) - (entry(1) - entry(0)));
    static_cast<T*>(p.sums)[n] = box.inside ? sum : poison<T>();
    if (!box.inside && p.fault != nullptr) report_fault(p.fault, n);
  }
};

template <class T>
struct BoxTerms {
  BoxTermParams p;

  TORCH_OPS_HD void operator()(int64_t n) const {
    const BoxCorners box(p.boxes, n);
    const T sum = static_cast<const T*>(p.sums)[n];
    const int64_t pixels = p.boxes.height * p.boxes.width;
    for (int c = 0; c < 4; ++c) {
      // The other corners add 0, and are spread out because terms for one entry are added in turn.
      const int64_t entry = box.counts(c) ? box.row(c) * p.boxes.width + box.column(c) : n % pixels;
      p.positions[4 * n + c] = box.image * pixels + entry;
      static_cast<T*>(p.terms)[4 * n + c] = !box.counts(c) ? 0 : c == 0 || c == 3 ? sum : -sum;
    }
  }
};

// These need the device's for_each, from cpu/parallel.h or cuda/launch.cuh.
template <class Context>
void sum_boxes_on(const Context& context, const BoxSumParams& p) {
  dispatch<int32_t, int64_t, float, double>(p.table.dtype, [&]<class T>(T) {
    for_each(context, p.boxes.batch * p.boxes.count, SumBox<T>{p});
  });
}

template <class Context>
void box_terms_on(const Context& context, const BoxTermParams& p) {
  dispatch<float, double>(p.dtype, [&]<class T>(T) {
    for_each(context, p.boxes.batch * p.boxes.count, BoxTerms<T>{p});
  });
}

}  // namespace torch_ops::integral_image
