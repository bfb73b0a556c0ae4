// Products with a matrix whose rows are long. Its columns are cut into panels, each with an x that
// fits in shared memory, where a gather costs a tenth of one from L2, and with 16-bit columns.
// A block takes some of the rows of one panel, and a group of lanes one row at a time. If there are
// several panels, a second launch adds their sums.

#include "common/cuda/warp.cuh"
#include "csr_spmv/cuda/tiles.cuh"

namespace torch_ops::csr_spmv {
namespace {

constexpr int kThreads = 512;
constexpr int kInFlight = 8;  // entries for each lane

// sums: [panels, rows], or null to store y
template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 3)
    panels_kernel(const __grid_constant__ Product p, Panels s, Acc<T>* sums) {
  extern __shared__ uint4 shared[];
  T* x = reinterpret_cast<T*>(shared);
  start_dependents();
  const int panel = blockIdx.x % s.count;
  const auto rows = static_cast<int>(p.matrix.rows);
  const int step = gridDim.x / s.count * (kThreads / s.lanes);
  const int member = threadIdx.x & (s.lanes - 1);
  int row = (blockIdx.x / s.count * kThreads + threadIdx.x) / s.lanes;
  const int32_t* starts = s.starts + int64_t{panel} * rows;
  const auto bounds = [&](int r) { return r < rows ? int2{starts[r], starts[rows + r]} : int2{}; };
  int2 next = bounds(row);

  const int64_t left = int64_t{panel} * s.width;
  stage_vector(static_cast<const T*>(p.x) + left,
               static_cast<int>(lesser<int64_t>(s.width, p.matrix.columns - left)), x);

  for (; row - lane_id() / s.lanes < rows; row += step) {
    const int2 own = next;
    next = bounds(row + step);
    Acc<T> sum = 0;
    for (int first = own.x + member; first < own.y; first += kInFlight * s.lanes) {
      T values[kInFlight];
      int columns[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int e = first + i * s.lanes;
        values[i] = e < own.y ? static_cast<const T*>(p.values)[e] : T{};
        columns[i] = e < own.y ? s.columns[e] : -1;
      }
      Acc<T> run = 0;  // summed apart, so that a long row keeps its digits
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (columns[i] >= 0) run += widen(values[i]) * widen(x[columns[i]]);
      }
      sum += run;
    }
    sum = sum_lanes(sum, s.lanes);
    if (member > 0 || row >= rows) continue;
    if (sums == nullptr) {
      p.store<T>(row, sum);
    } else {
      sums[int64_t{panel} * rows + row] = sum;
    }
  }
}

struct Survey {
  int longest;   // part of a row in a panel
  int heaviest;  // panel
  int unsorted;  // whether some row's panels are not in order
};

// A warp takes one row's part in one panel.
__global__ void survey_kernel(Lists m, Panels s, int* loads, Survey* survey) {
  const int64_t n = global_thread_id() / kWarp;
  if (n >= s.count * m.rows) return;
  const int64_t panel = n / m.rows;
  const int length = s.starts[n + m.rows] - s.starts[n];
  for (int e = s.starts[n] + lane_id(); e < s.starts[n + m.rows]; e += kWarp) {
    if (static_cast<uint64_t>(m.index[e] - panel * s.width) >= s.width) survey->unsorted = 1;
  }
  if (lane_id() > 0) return;
  if (length > survey->longest) atomicMax(&survey->longest, length);
  if (s.count == 1) return;
  const int load = atomicAdd(&loads[panel], length) + length;
  if (load > survey->heaviest) atomicMax(&survey->heaviest, load);
}

}  // namespace

Panels plan_panels(const CudaContext& context, const Context& lasting, const Lists& m) {
  // The widest panel whose x fits as float64, so that a plan serves every type.
  const int widest = lesser(1 << 14, context.chip.shared_bytes / 8) / 8 * 8;
  Panels s{.count = static_cast<int>(ceil_div(m.columns, widest))};
  s.width = static_cast<int>(ceil_div(m.columns, s.count * 8) * 8);
  const int64_t parts = m.rows * s.count;
  const int64_t mean = m.entries / parts;
  s.lanes = 4;
  while (s.lanes < kWarp && mean * 5 > s.lanes * kInFlight * 4) s.lanes *= 2;
  // The parts have to be long enough to read whole lines, and many enough to fill the GPU.
  if (mean < 32 || m.rows * s.lanes < kThreads ||
      parts * s.lanes < int64_t{kThreads} * context.chip.multiprocessors || m.entries < 1 << 20)
    return {};

  auto* starts = context.scratch<int32_t>(parts + m.rows);
  for_each(context, parts + m.rows, [m, s, starts] __device__(int64_t n) {
    const int64_t panel = n / m.rows;
    auto [low, high, valid] = m.row(n - panel * m.rows);
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (m.index[middle] < panel * s.width) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    starts[n] = static_cast<int32_t>(low);
  });
  s.starts = starts;
  auto* counters = context.scratch<int>(3 + s.count);
  check_cuda(cudaMemsetAsync(counters, 0, (3 + s.count) * sizeof(int), context.stream));
  launch(context, survey_kernel, {ceil_div(parts * kWarp, kThreads), kThreads}, m, s, counters + 3,
         reinterpret_cast<Survey*>(counters));
  const Survey survey = fetch(context, reinterpret_cast<Survey*>(counters));
  // Nothing balances the parts, so none may hold up the rest.
  if (survey.unsorted != 0 || survey.longest > 8 * mean ||
      survey.heaviest > 2 * m.entries / s.count)
    return {};

  auto* kept = lasting.scratch<int32_t>(parts + m.rows);
  auto* columns = lasting.scratch<uint16_t>(m.entries);
  check_cuda(cudaMemcpyAsync(kept, starts, (parts + m.rows) * sizeof(int32_t),
                             cudaMemcpyDeviceToDevice, context.stream));
  for_each(context, m.entries, [m, s, columns] __device__(int64_t e) {
    columns[e] = static_cast<int>(m.index[e]) % s.width;
  });
  s.starts = kept;
  s.columns = columns;
  return s;
}

void multiply_panels(const CudaContext& context, const Product& p, const Panels& s) {
  dispatch_floats(p.dtype, [&]<class T>(T) {
    // One wave of blocks, since each begins by copying its x.
    const size_t bytes = s.width * sizeof(T);
    const int wave = resident_blocks(context, panels_kernel<T>, kThreads, bytes);
    const int64_t per_panel =
        lesser<int64_t>(greater(1, wave / s.count), ceil_div(p.matrix.rows * s.lanes, kThreads));
    auto* sums = s.count > 1 ? context.scratch<Acc<T>>(s.count * p.matrix.rows) : nullptr;
    launch(context, panels_kernel<T>, {per_panel * s.count, kThreads, bytes}, p, s, sums);
    if (sums != nullptr) add_partial_results(context, p, sums, s.count, p.matrix.rows);
  });
}

}  // namespace torch_ops::csr_spmv
