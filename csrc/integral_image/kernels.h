// Integral images, sums over boxes from them, and sums over sliding windows.
#pragma once

#include "common/context.h"
#include "common/lists.h"
#include "integral_image/plan.h"

namespace torch_ops::integral_image {

// [batch, height, width], with strides in elements that are not negative.
template <class Pointer>
struct Images {
  DType dtype;
  Pointer data;
  int64_t batch, height, width;
  int64_t batch_stride, row_stride, column_stride;

  template <class T>
  TORCH_OPS_HD T* at(int64_t b, int64_t y, int64_t x) const {
    return static_cast<T*>(data) + b * batch_stride + y * row_stride + x * column_stride;
  }

  Images transposed() const {
    return {dtype, data, batch, width, height, batch_stride, column_stride, row_stride};
  }

  Images<const void*> readable() const {
    return {dtype, data, batch, height, width, batch_stride, row_stride, column_stride};
  }
};

template <class T>
Images<void*> scratch_images(const Context& context, int64_t batch, int64_t height, int64_t width) {
  return {dtype_of<T>(), context.scratch<T>(batch * height * width),
          batch,         height,
          width,         height * width,
          width,         1};
}

// Neither is empty, and both have a column stride of 1.
struct TableParams {
  Images<const void*> image;
  Images<void*> table;  // of the image's shape
  bool pad;             // whether to write zeros to the table's row -1 and column -1
  bool squared;
};

// Each image has `count` boxes of x1, y1, x2, y2.
struct Boxes {
  Indices corners;       // [batch, count, 4], or [count, 4] with a batch stride of 0
  int64_t batch_stride;  // in boxes
  int64_t batch, count;
  int64_t height, width;  // of the table
  int64_t padding;        // 1 if it has a row and a column in front of the image's
};

// A box that leaves the image is reported, and its sum poisoned.
struct BoxSumParams {
  Boxes boxes;
  Images<const void*> table;
  void* sums;      // [batch, count]
  int64_t* fault;  // may be null
};

// The adjoint of the sums, as four terms for each box that are to be added into a flat table.
struct BoxTermParams {
  Boxes boxes;
  DType dtype;
  const void* sums;    // [batch, count]
  int64_t* positions;  // [batch, count, 4]
  void* terms;         // [batch, count, 4]
};

// out[y] is the sum of the rows y + first to y + first + size - 1 of `in`, where they exist.
// On the CPU both are float32 or both float64, and `in` has a column stride of 1. CUDA also reads
// uint8 and 16-bit floats into float32, and writes float32 into 16-bit floats.
struct WindowParams {
  Images<const void*> in;
  Images<void*> out;  // its height may differ
  int64_t first;
  int64_t size;
  bool mean;  // whether to divide by the number of those rows
};

void build_table(const CpuContext&, const TableParams&, const TablePlan&);
void build_table(const CudaContext&, const TableParams&, const TablePlan&);
void sum_boxes(const CpuContext&, const BoxSumParams&);
void sum_boxes(const CudaContext&, const BoxSumParams&);
void box_terms(const CpuContext&, const BoxTermParams&);
void box_terms(const CudaContext&, const BoxTermParams&);
void sum_windows(const CpuContext&, const WindowParams&);
void sum_windows(const CudaContext&, const WindowParams&);

}  // namespace torch_ops::integral_image
