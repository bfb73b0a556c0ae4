"""Sparse structures of the kinds for which a plan chooses different kernels."""

import numpy as np
import scipy.sparse
import torch
from references import splits_of


def scattered(lengths, columns, ordered=False):
    """Offsets, columns and width. A column can repeat within a row."""
    crow = splits_of(lengths)
    col = torch.randint(columns, (int(crow[-1]),))
    if ordered:
        col = (col + torch.repeat_interleave(crow.diff()) * columns).sort().values % columns
    return crow, col, columns


def diagonals(size, offsets):
    matrix = scipy.sparse.diags([np.ones(size - abs(k)) for k in offsets], offsets, format="csr")
    return torch.from_numpy(matrix.indptr), torch.from_numpy(matrix.indices), size


def mesh(rows, length):
    """Rows of nearly one length, with columns near the diagonal."""
    crow, col, _ = scattered(torch.randint(length - 3, length + 3, (rows,)), 500)
    return crow, (col + torch.repeat_interleave(crow.diff())) % rows, rows


STRUCTURES = {
    "stencil": lambda: diagonals(5003, [-70, -1, 0, 1, 70]),
    "large_stencil": lambda: diagonals(600_001, [-1, 0, 1]),
    "far_diagonals": lambda: diagonals(100_000, [-40_000, 0, 40_000]),
    "mesh": lambda: mesh(70_000, 14),
    "blocks": lambda: mesh(3000, 81),
    "pruned": lambda: scattered(torch.randint(300, 500, (3001,)), 4099),
    "wide": lambda: scattered(torch.randint(500, 700, (2100,)), 100_003, ordered=True),
    "wide_unsorted": lambda: scattered(torch.randint(500, 700, (2100,)), 100_003),
    "power_law": lambda: scattered(torch.rand(20_000).clamp_min(1e-4).pow(-1.1).long() - 1, 30_000),
    "one_huge_row": lambda: scattered([2, 0, 700_000, 1, 150_000], 1000),
    "mostly_empty": lambda: scattered(3 * (torch.rand(300_000) < 0.001), 50),
    "one_column": lambda: scattered([1] * 5000, 1),
    "no_entries": lambda: scattered([0] * 7, 5),
    "no_rows": lambda: scattered([], 5),
    "no_columns": lambda: (splits_of([0, 0]), torch.zeros(0, dtype=torch.int64), 0),
}


def as_tensor(crow, col, values, columns):
    shape = (len(crow) - 1, columns)
    return torch.sparse_csr_tensor(crow, col, values, shape, check_invariants=False)
