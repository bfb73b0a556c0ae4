// The CUDA kernels among which a Plan chooses.
#pragma once

#include "csr_spmv/kernels.h"

namespace torch_ops::csr_spmv {

// The items in the tile of a block, for k = 1 and for sampling.
constexpr int kBlockItems = 2048;

// cuts: [tiles + 1], the rows before each tile. It also clears the faults.
void cut_tiles(const CudaContext&, const RowSplits&, int items, int32_t* cuts, Faults*);

const Faults* multiply_vector(const CudaContext&, const Product&, const Layout&);
const Faults* multiply_matrix(const CudaContext&, const Product&);

void multiply_rows(const CudaContext&, const Product&, int lanes);
void multiply_columns(const CudaContext&, const Product&);

// Stores y from sums [parts, length] of the accumulation type.
void add_partial_results(const CudaContext&, const Product&, const void* sums, int64_t parts,
                         int64_t length);

// These two return an empty encoding if theirs does not suit the matrix.
Slices plan_slices(const CudaContext&, const Context& lasting, const Lists&);
Panels plan_panels(const CudaContext&, const Context& lasting, const Lists&);
void multiply_slices(const CudaContext&, const Product&, const Slices&);
void multiply_panels(const CudaContext&, const Product&, const Panels&);

}  // namespace torch_ops::csr_spmv
