"""torch_cluster's searches and sampling, for up to three dimensions. See docs/pyg.md."""

import torch
from torch import Tensor

from torch_ops._arguments import as_tensor, whole
from torch_ops.neighbors import Neighbors, batch_to_row_splits
from torch_ops.sampling import farthest_point_sample
from torch_ops.search import knn_search, radius_search

__all__ = ["fps", "knn", "knn_graph", "radius", "radius_graph"]


def _positions(x: Tensor) -> Tensor:
    x = x.detach().unsqueeze(1) if x.dim() == 1 else x.detach()
    return x.float() if x.dtype == torch.float16 or x.dtype == torch.bfloat16 else x


def _splits(
    batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None
) -> tuple[Tensor | None, Tensor | None]:
    if batch_x is not None and batch_y is not None:
        if batch_size is None:
            last = torch.cat([batch_x[-1:], batch_y[-1:], batch_x.new_zeros([1])]).max()
            batch_size = int(last) + 1
        return batch_to_row_splits(batch_x, batch_size), batch_to_row_splits(batch_y, batch_size)
    for batch in (batch_x, batch_y):
        if batch is not None and bool(batch.any()):
            raise RuntimeError("batch_x and batch_y must be given together for several clouds")
    return None, None


def _rows(near: Neighbors) -> Tensor:
    splits = near.row_splits
    rows = torch.arange(splits.size(0) - 1, device=splits.device)
    return torch.ops.torch_ops._segment_expand(rows, splits, near.index.size(0))


def _along(flow: str, queries_first: Tensor) -> Tensor:
    if flow not in ("source_to_target", "target_to_source"):
        raise RuntimeError(f'flow must be "source_to_target" or "target_to_source", got "{flow}"')
    return queries_first.flip(0) if flow == "source_to_target" else queries_first


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """`[2, E]`: each y in row 0, with the nearest few of the x at a distance of less than `r`."""
    points, queries = _positions(x), _positions(y)
    x_splits, y_splits = _splits(batch_x, batch_y, batch_size)
    most, bound = whole(max_num_neighbors, "max_num_neighbors"), as_tensor(r, "r", points)
    excludes = ignore_same_index and x.size(0) == y.size(0)
    drops = ignore_same_index and not excludes
    # torch_cluster rounds the radius after it has squared it, and leaves out the rim.
    near = radius_search(
        points,
        queries,
        bound.double() * (1 + 1e-6),
        points_row_splits=x_splits,
        queries_row_splits=y_splits,
        max_neighbors=most + int(drops),
        exclude_self=excludes,
    )
    rows, keep = _rows(near), near.distance < bound.double().square().to(points.dtype)
    if drops:
        keep = keep & (near.index != rows)
        before = keep.cumsum(0) - keep.long()
        keep = keep & (before - before[near.row_splits[rows]] < most)
    kept = keep.nonzero()[:, 0]
    return torch.stack([rows.index_select(0, kept), near.index.index_select(0, kept).long()])


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`[2, E]`: the edges to each point from its nearest few at a distance of less than `r`."""
    edges = radius(x, x, r, batch, batch, max_num_neighbors, num_workers, batch_size, not loop)
    return _along(flow, edges)


def _nearest(
    x: Tensor,
    y: Tensor,
    k: int,
    splits: tuple[Tensor | None, Tensor | None],
    cosine: bool,
    exclude_self: bool,
) -> Tensor:
    points, queries = _positions(x), _positions(y)
    if cosine:  # on the unit sphere, the nearest points have the largest cosines
        points = points / torch.linalg.vector_norm(points, dim=1, keepdim=True)
        queries = queries / torch.linalg.vector_norm(queries, dim=1, keepdim=True)
    near = knn_search(points, queries, k, "L2", False, splits[0], splits[1], None, exclude_self)
    return torch.stack([_rows(near), near.index.long()])


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`[2, E]`: each y in row 0, with its `k` nearest x."""
    return _nearest(x, y, k, _splits(batch_x, batch_y, batch_size), cosine, False)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`[2, E]`: the edges to each point from its `k` nearest."""
    splits = None if batch is None else batch_to_row_splits(batch, batch_size)
    return _along(flow, _nearest(x, x, k, (splits, splits), cosine, not loop))


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """The indices of a share of each cloud, by default half, by farthest point sampling."""
    if ptr is not None:
        splits = _as_splits(ptr, src)
    elif batch is not None:
        splits = batch_to_row_splits(batch, batch_size)
    else:
        splits = torch.arange(2, device=src.device) * src.size(0)
    share = torch.full([], 0.5, device="cpu")
    if ratio is not None:
        share = as_tensor(ratio, "ratio", src, torch.float32)
    if not bool((share >= 0).all()):
        raise RuntimeError(f"ratio must be at least 0, got {share}")
    sizes = splits.diff()
    # In float32, as torch_cluster counts.
    counts = (sizes.float() * share.clamp_max(1)).ceil().long()
    starts = torch.zeros_like(sizes)
    if random_start:
        starts = (torch.rand_like(sizes, dtype=torch.float64) * sizes).long()
    return farthest_point_sample(_positions(src).flatten(1), counts, None, splits, starts)[0]


def _as_splits(ptr: Tensor | list[int], like: Tensor) -> Tensor:
    if isinstance(ptr, Tensor):
        return ptr.to(like.device)
    return torch.tensor(ptr, dtype=torch.int64, device=like.device)
