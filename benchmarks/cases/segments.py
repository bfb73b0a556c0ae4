"""Reductions over ragged rows."""

from functools import partial

import torch

import torch_ops
import torch_ops.open3d as ml3d
from cases.draw import FLOATS, HALVES, Case, Draw, case


@case("segment_reduce sums", "segment_reduce extremes", "open3d.ops.reduce_subarrays_sum")
def reduction(draw: Draw) -> Case:
    is_open3d = draw.name.startswith("open3d")
    dtype = draw.noted(*(t for t in FLOATS if not (is_open3d and t in HALVES)))
    width = 1 if is_open3d else draw.pick(1, 3, 16, 64, 256)
    # torch adds 16-bit values in their own type, which is no twin for long rows.
    mean = draw.between(2, min(64 if dtype in HALVES else 2000, draw.size / width))
    rows = max(1, draw.size // (width * mean))
    draw.note(f"{rows:,} rows of about {mean}", f"width {width}")
    splits = draw.row_splits(rows, mean)
    values = draw.laid_out(draw.normal(int(splits[-1]), width, dtype=dtype).squeeze(1))

    if is_open3d:
        reduce = "sum"
        ours = partial(ml3d.ops.reduce_subarrays_sum, values, splits)
    else:
        reduce = draw.noted(*(("sum", "mean") if draw.name.endswith("sums") else ("min", "max")))
        ours = partial(torch_ops.segment_reduce, values, splits, reduce, check=False)
    twin = partial(torch.segment_reduce, values, reduce, offsets=splits, unsafe=True)
    return Case(
        ours,
        {"`torch.segment_reduce`": twin},
        leaves=() if is_open3d else (values,),
        reads=(values, splits),
        checked=None if is_open3d else partial(ours, check=True),
        waits=is_open3d,
        dtype=dtype,
    )
