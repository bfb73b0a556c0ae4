from functools import partial

import references
import torch
from torch import Tensor

import torch_ops
from operators.entry import BROKEN_SPLITS, Operator, ops, ragged, randn


def segments_sample(size):
    row_splits = ragged(size)
    return {"values": randn(int(row_splits[-1]), 3), "row_splits": row_splits}


def segment_mean(values: Tensor, row_splits: Tensor):
    return torch_ops.segment_reduce(values, row_splits, "mean")


def segment_max(values: Tensor, row_splits: Tensor):
    return torch_ops.segment_reduce(values, row_splits, "max")


def segments_entry(call, reduce):
    return Operator(
        name=f"segment_reduce_{reduce}",
        sample=segments_sample,
        call=call,
        reference=partial(references.segment_reduce, reduce=reduce),
        raw=lambda *inputs: (ops.segment_reduce.default, (*inputs, reduce)),
        payload=("values",),
        long_sum=lambda n: {
            "values": torch.full((n, 3), 0.1),
            "row_splits": torch.tensor([0, 5, n]),
        },
        bad={
            **BROKEN_SPLITS,
            "row_splits must have dtype int32 or int64, got float32": lambda x: {
                "row_splits": x["row_splits"].float()
            },
            "values must have dtype .* got bool": lambda x: {"values": x["values"] > 0},
        },
        unchecked=list(BROKEN_SPLITS.values()),
    )


OPERATORS = [
    segments_entry(segment_mean, "mean"),
    segments_entry(segment_max, "max"),
]
