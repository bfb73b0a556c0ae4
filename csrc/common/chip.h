// What the choice of a kernel may know about a device.
#pragma once

namespace torch_ops {

struct Chip {
  // What the running kernels were compiled for, such as 75, or 0 on the CPU. It is lower than the
  // GPU's own when the driver compiled older PTX.
  int architecture = 0;
  bool has_wgmma = false;
  int multiprocessors = 0;  // on the CPU, torch's threads
  int shared_bytes = 0;     // the most dynamic shared memory of a block

  bool is_gpu() const { return architecture > 0; }
};

// `device` is the current one. Defined in cuda/chip.cu.
Chip cuda_chip(int device);

}  // namespace torch_ops
