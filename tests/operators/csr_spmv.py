from functools import partial

import references
import torch
from torch import Tensor

import torch_ops
from operators.entry import Operator, changed, ops, ragged, randn


def csr_sample(size, trailing):
    crow_indices, columns = ragged(size), size + size // 2
    entries = int(crow_indices[-1])
    return {
        "crow_indices": crow_indices,
        "col_indices": torch.randint(max(1, columns), (entries,)),
        "values": randn(entries),
        "x": randn(columns, *trailing),
    }


def one_row_and_one_column(length, trailing):
    return {
        "crow_indices": torch.tensor([0, 5, length]),
        "col_indices": torch.zeros(length, dtype=torch.int64),
        "values": torch.full((length,), 0.1),
        "x": torch.full((2, *trailing), 0.7),
    }


def csr_spmv(crow_indices: Tensor, col_indices: Tensor, values: Tensor, x: Tensor):
    return torch_ops.csr_spmv(crow_indices, col_indices, values, x)


BROKEN_MATRICES = {
    r"crow_indices\[0\] is 1": changed("crow_indices", 0, 1),
    r"crow_indices\[2\] is -7": changed("crow_indices", 2, -7),
    r"crow_indices\[3\] is 1000000000": changed("crow_indices", 3, 10**9),
    r"end at 38, but crow_indices\[13\] is 39": changed("crow_indices", -1, 39),
    r"col_indices\[1\] is -1": changed("col_indices", 1, -1),
    r"columns, 19, but col_indices\[9\] is 19": changed("col_indices", 9, 19),
    r"col_indices\[4\] is 4294967296": changed("col_indices", 4, 2**32),
}


def csr_entry(name, trailing):
    return Operator(
        name=name,
        sample=partial(csr_sample, trailing=trailing),
        call=csr_spmv,
        reference=references.csr_spmv,
        raw=lambda *inputs: (ops.csr_spmv.default, inputs),
        payload=("x", "values"),
        long_sum=partial(one_row_and_one_column, trailing=trailing),
        bad={
            **BROKEN_MATRICES,
            r"values must have shape \[38\]": lambda x: {"values": x["values"][1:]},
            "x must have dtype float32, got float64": lambda x: {"x": x["x"].double()},
            r"x must have shape \[n\] or \[n, k\]": lambda x: {"x": x["x"][None, None]},
            "col_indices must have dtype int32 or int64": lambda x: {"col_indices": x["values"]},
        },
        unchecked=list(BROKEN_MATRICES.values()),
    )


OPERATORS = [
    csr_entry("csr_spmv", ()),
    csr_entry("csr_spmv_matrix", (4,)),
]
