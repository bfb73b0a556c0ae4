"""The operators' rules for `torch.func.vmap`.

Where the batch can be one more axis, more channels or more points, a rule makes one call of it.
Otherwise the operator is called for each member. The rules are in Python since torch's C++ headers
for them do not compile outside torch, and `vmap` itself exists only in Python.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Results = list[Tensor] | None  # with the batch as their first axis; None asks for the loop


class Batched:
    """One call's arguments by name. Those that are batched have the batch as their first axis."""

    def __init__(self, op: Any, size: int, axes: tuple[Any, ...], given: tuple[Any, ...]) -> None:
        self.op, self.size = op, size
        self.arguments = {a.name: a.default_value for a in op._schema.arguments}
        self.names: set[str] = set()
        for name, value, axis in zip(list(self.arguments), given, axes, strict=False):
            self.arguments[name] = value.movedim(axis, 0) if isinstance(axis, int) else value
            self.names |= {name} if isinstance(axis, int) else set()
        self.first = next(iter(self.arguments))

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def only(self, *names: str) -> bool:
        """Whether no other arguments are batched."""
        return self.names <= set(names)

    def expanded(self, name: str) -> Tensor:
        value = self[name]
        return value if name in self.names else value.expand(self.size, *value.shape)

    def merged(self, name: str, axis: int = 0) -> Tensor | None:
        """With the batch as the slower part of one of its own axes."""
        if self[name] is None:
            return None
        return self.expanded(name).movedim(0, axis).flatten(axis, axis + 1)

    def split(self, results: list[Tensor], axis: int = 0) -> list[Tensor]:
        """The way back."""
        sizes = [(self.size, x.size(axis) // self.size) for x in results]
        return [x.unflatten(axis, s).movedim(axis, 0) for x, s in zip(results, sizes, strict=True)]

    def run(self, **changes: Any) -> list[Tensor]:
        out = self.op(*(self.arguments | changes).values())
        return [out] if isinstance(out, Tensor) else list(out or ())

    def loop(self) -> list[Tensor]:
        runs = [self.run(**{name: self[name][n] for name in self.names}) for n in range(self.size)]
        if any(x.shape != y.shape for run in runs for x, y in zip(run, runs[0], strict=True)):
            raise RuntimeError(
                f"vmap needs results of one size, but those of {self.op.name()} depend on the "
                "data. Give the clouds as one batch, with row splits"
            )
        return [torch.stack(parts) for parts in zip(*runs, strict=True)]


def _last_axis(b: Batched) -> Results:
    if not b.only("values") or b["values"].dim() < 2:
        return None
    return [b.run(values=b["values"].movedim(0, -1))[0].movedim(-1, 0)]


def _leading_axis(own_axes: int, b: Batched) -> Results:
    return b.run() if b.only(b.first) and b[b.first].dim() > own_axes else None


def _more_images(own_axes: int, b: Batched) -> Results:
    images = b.expanded(b.first)
    boxes = b["boxes"] if "boxes" in b.names else b["boxes"][None]
    leading = images.dim() - own_axes
    if leading < 1 or boxes.dim() not in (3, leading + 2):
        return None
    while boxes.dim() < leading + 2:
        boxes = boxes.unsqueeze(1)
    return b.run(**{b.first: images}, boxes=boxes)


def _more_queries(b: Batched) -> Results:
    """The rows of the k nearest in one cloud all have one length."""
    varies = b["radius"] is not None or b["points_row_splits"] is not None
    if not b.only("queries") or varies or b["ignore_query_point"] or b["exclude_self"]:
        return None
    *edges, row_splits = b.run(queries=b.merged("queries"))
    return [*b.split(edges), row_splits[: b["queries"].size(1) + 1].expand(b.size, -1)]


def _more_points(b: Batched) -> Results:
    """Copies of the clouds side by side, for a convolution's results by point or by edge."""
    points = b.expanded("features").size(1)
    # With a check, messages should name a bad list's own positions.
    if (
        b.names & {"filters", "offset", "period", "extents"}
        or b["check"]
        or b["spare"]
        or b.arguments.get("out_row_splits") is not None
        or b.size * points >= 2**31 - 1
    ):
        return None
    names = ["grad", "features", "basis"]
    if "basis" not in b.arguments:
        names[2:] = ["inp_positions", "out_positions", "weights", "motion"]
        names += ["extents"] if b["extents"].dim() > 0 and b["extents"].size(0) != 1 else []
    index = b.expanded("index")
    copy = torch.arange(b.size, device=index.device)[:, None]
    splits = b.expanded("row_splits") + copy * index.size(1)
    return b.split(
        b.run(
            **{name: b.merged(name) for name in names},
            index=(index + copy * points)
            .masked_fill((index < 0) | (index >= points), -1)
            .flatten(),
            row_splits=torch.cat([splits[0, :1], splits[:, 1:].flatten()]),
        )
    )


_OPERANDS = ("grad", "features", "filters", "basis")
# The result for one operand, another operand, and the axes of channels that the two share, counted
# from the last.
_SHARED_CHANNELS = (
    ("grad", "filters", -1, -1),
    ("features", "filters", -1, -2),
    ("filters", "grad", -1, -1),
    ("filters", "features", -2, -1),
)


def _convolve(b: Batched) -> Results:
    wanted = [name for name, flag in zip(_OPERANDS, b["wanted"], strict=False) if flag]
    for result, source, *from_last in _SHARED_CHANNELS:
        # Of the result's own operand, only the shape counts.
        if wanted == [result] and source in b.names and b.only(source, result):
            axes = {
                name: axis
                + (b["filters"].dim() - ("filters" in b.names) if name == "filters" else 2)
                for name, axis in zip((result, source), from_last, strict=True)
            }
            wider = {name: b.merged(name, axis) for name, axis in axes.items()}
            return b.split(b.run(**wider), axes[result])
    return None if "filters" in wanted else _more_points(b)


def _more_columns(b: Batched) -> Results:
    if not b.only("x") or b["x"].dim() not in (2, 3):
        return None
    if b["x"].dim() == 3:
        return b.split(b.run(x=b.merged("x", 1)), 1)
    out = b.run(x=b["x"].t(), bias=None)[0].t()
    return [out if b["bias"] is None else out + b["bias"]]


def _more_rows(operand: str, by_row: tuple[str, ...], axis: int, b: Batched) -> Results:
    """`by_row`: numbers or matrices [rows or 1, groups or 1]. `axis`: the rows' in the result."""
    rows = b.expanded(operand)
    if not b.only(operand, *by_row) or rows.dim() != 3:
        return None
    changes = {operand: b.merged(operand)}
    for name in by_row:
        value = b[name]
        if name in b.names and value.dim() == 1:
            value = value.to(rows.device).view(-1, 1, 1)
        if value is not None and value.dim() > 0:
            changes[name] = value.expand(b.size, rows.size(1), value.size(-1)).flatten(0, 1)
    return b.split(b.run(**changes), axis)


def _inner_products(b: Batched) -> Results:
    by_a = _more_rows("a", ("a_scale", "a_zero_point", "c"), 0, b)
    if by_a is not None or b["c"] is not None:
        return by_a
    return _more_rows("b", ("b_scale", "b_zero_point", "bias"), 1, b)


_RULES: dict[str, Callable[[Batched], Results] | None] = {
    **dict.fromkeys(("segment_reduce", "_segment_expand", "_gather", "_scatter_sum"), _last_axis),
    "_search": _more_queries,
    **dict.fromkeys(("neighbors_from_lists", "invert_neighbors", "_row_splits")),
    **dict.fromkeys(("_farthest_points", "_voxels")),
    **dict.fromkeys(("_convolve", "_basis_convolve"), _convolve),
    "_influences": partial(_more_rows, "displacement", (), 0),
    **dict.fromkeys(("_convolve_edge_gradients", "_edge_windows"), _more_points),
    **dict.fromkeys(("integral_image", "_window_sum"), partial(_leading_axis, 2)),
    "box_sum": partial(_more_images, 2),
    "_box_scatter": partial(_more_images, 1),
    "_csr_product": _more_columns,
    **dict.fromkeys(("_csr_sample", "_csr_plan")),
    "_inner_products": _inner_products,
    "_round_values": partial(_more_rows, "x", ("scale", "zero_point"), 0),
    "_dequantize": partial(_more_rows, "values", ("scale", "zero_point"), 0),
    "_derive_scales": partial(_more_rows, "x", (), 0),
    "saturate_cast": partial(_leading_axis, 0),
    "_wide_mm": partial(_more_rows, "a", (), 0),
    **dict.fromkeys(("hamming_topk", "_quantized_linear"), partial(_leading_axis, 1)),
    **dict.fromkeys(
        ("pack_bits", "unpack_bits", "pack_int4", "unpack_int4"), partial(_leading_axis, 1)
    ),
}


def _apply(name: str, info: Any, axes: tuple[Any, ...], *given: Any) -> tuple[Any, int | None]:
    b = Batched(getattr(torch.ops.torch_ops, name).default, info.batch_size, axes, given)
    rule = _RULES[name]
    if b.size == 0:  # a member of ones gives the shapes
        members = {name: b[name].new_ones(b[name].shape[1:]) for name in b.names}
        results = [x.expand(0, *x.shape) for x in b.run(**members)]
    else:
        results = (rule(b) if rule else None) or b.loop()
    returns = b.op._schema.returns
    if len(returns) != 1:
        return (tuple(results), 0) if results else (None, None)
    return results if isinstance(returns[0].type, torch.ListType) else results[0], 0


for _name in _RULES:
    torch.library.register_vmap(f"torch_ops::{_name}", partial(_apply, _name))
