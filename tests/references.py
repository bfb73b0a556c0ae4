"""What each operator should compute, in plain PyTorch and NumPy. These are the specifications."""

import math
from functools import partial

import numpy as np
import torch

# The largest error allowed, as a fraction of the largest expected value.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def assert_matches(actual, expected, tolerance=None, least_scale=0):
    """Integers must be equal; floats close, with NaN in the same places."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if not actual.is_floating_point():
        assert torch.equal(actual.long(), expected.long())
        return
    finite = expected[expected.isfinite()]
    scale = float(finite.abs().max()) if finite.numel() else 0
    allowed = (tolerance or TOLERANCE[actual.dtype]) * max(scale, least_scale)
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=0, atol=allowed, equal_nan=True
    )


def splits_of(sizes):
    return torch.cat([torch.zeros(1, dtype=torch.int64), torch.as_tensor(sizes).long().cumsum(0)])


def rows_of(row_splits):
    """The row of each entry."""
    return torch.repeat_interleave(row_splits.diff().long())


def segment_reduce(values, row_splits, reduce="sum"):
    function = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax}[reduce]
    rows = values.split(row_splits.diff().tolist()) if len(row_splits) > 1 else []
    totals = [function(row, 0) if len(row) else row.sum(0) for row in rows]
    return torch.stack(totals) if totals else values[:0]


def norm(displacement, metric):
    """Works on tensors and arrays, and rounds in the order that the search promises."""
    x, y, z = (
        abs(displacement[..., axis]) if axis < displacement.shape[-1] else 0 * displacement[..., 0]
        for axis in range(3)
    )
    if metric == "Linf":
        larger = torch.maximum if torch.is_tensor(x) else np.maximum
        return larger(larger(x, y), z)
    return (x * x + y * y) + z * z if metric == "L2" else (x + y) + z


def search(
    points,
    queries,
    radius=None,
    k=None,
    metric="L2",
    ignore_query_point=False,
    points_row_splits=None,
    queries_row_splits=None,
    exclude_self=False,
):
    """Brute force. Rows are by index, but with k by distance and then index."""
    p, q = points.detach().numpy(), queries.detach().numpy()
    with np.errstate(over="ignore"):
        distance = norm(p[None] - q[:, None], metric)
    allowed = np.ones(distance.shape, bool)
    if ignore_query_point:
        allowed &= (p[None] != q[:, None]).any(-1)
    if points_row_splits is not None:
        allowed &= (rows_of(queries_row_splits)[:, None] == rows_of(points_row_splits)).numpy()
    if exclude_self:
        allowed &= ~np.eye(len(p), dtype=bool)
    if radius is not None:
        limit = torch.as_tensor(radius, dtype=points.dtype).detach().reshape(-1, 1)
        allowed &= distance <= (limit * limit if metric == "L2" else limit).numpy()
    rows = [np.flatnonzero(row) for row in allowed]
    if k is not None:
        rows = [row[np.argsort(distance[i, row], kind="stable")[:k]] for i, row in enumerate(rows)]
    index = torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *rows]))
    row_splits = splits_of([len(row) for row in rows])
    return norm(points[index] - queries[rows_of(row_splits)], metric), index, row_splits


def nearest_image(displacement, period):
    """A period of 0 or infinity leaves its axis open."""
    is_open = (period == 0) | period.isinf()
    lengths = torch.where(is_open, 1, period.double())
    return displacement - torch.where(is_open, 0, lengths * (displacement / lengths).round())


def periodic_search(points, queries, period, radius=None, k=None, metric="L2"):
    """Brute force in float64, with rows in the order of `search`."""
    distance = norm(
        nearest_image(points.double()[None] - queries.double()[:, None], period), metric
    )
    if k is not None:
        distance, index = (x[:, :k] for x in distance.sort(stable=True))
        return distance.flatten(), index.flatten(), splits_of([index.size(1)] * len(queries))
    within = distance <= (radius**2 if metric == "L2" else radius)
    return distance[within], within.nonzero()[:, 1], splits_of(within.sum(1))


def with_capacity(distance, index, row_splits, capacity):
    """A search's result that fits, with zeros in its spare room."""
    spare = (0, capacity - len(index))
    return *(torch.nn.functional.pad(x, spare) for x in (distance, index)), row_splits


def sorted_rows(distance, index, row_splits):
    """A search's result with each row by index."""
    order = (rows_of(row_splits) * 2**31 + index).argsort()
    return distance[order], index[order], row_splits


def _root(x):
    return x.clamp_min(1e-300).sqrt()


def to_cube(q, mapping):
    if mapping == "identity":
        return q
    n = _root(q.square().sum(1, keepdim=True))
    if mapping == "ball_to_cube_radial":
        h = q.abs().amax(1, keepdim=True)
        return torch.where(h < 1e-8, 0, q * n / h.clamp_min(1e-8))

    xy, z = q[:, :2], q[:, 2:]
    rho2 = xy.square().sum(1, keepdim=True)
    cap = torch.cat([xy * (3 * n / (n + z.abs()).clamp_min(1e-30)).sqrt(), z.sign() * n], 1)
    side = torch.cat([xy * n / rho2.clamp_min(1e-30).sqrt(), 1.5 * z], 1)
    cx, cy, cz = torch.where(n * n < 1e-12, 0, torch.where(1.25 * z * z > rho2, cap, side)).unbind(
        1
    )

    on_axis = cx * cx + cy * cy < 1e-12
    along_x = cy.abs() <= cx.abs()
    major, minor = torch.where(along_x, cx, cy), torch.where(along_x, cy, cx)
    a = torch.where(on_axis, 0, major.sign() * _root(cx * cx + cy * cy))
    b = a * 4 / math.pi * torch.atan(minor / torch.where(on_axis, 1, major))
    return torch.stack([torch.where(along_x, a, b), torch.where(along_x, b, a), cz], 1)


WINDOWS = {
    "poly6": lambda r: (1 - r**2) ** 3,
    "spiky": lambda r: (1 - r) ** 3,
    "linear": lambda r: 1 - r,
    "cosine": lambda r: (1 + torch.cos(math.pi * r)) / 2,
    "cubic_spline": lambda r: torch.where(r < 0.5, 1 - 6 * r**2 + 6 * r**3, 2 * (1 - r) ** 3),
    "wendland": lambda r: (1 - r) ** 4 * (1 + 4 * r),
}


def cell_weights(t, size, interpolation):
    """[E] grid coordinates to [E, size] weights."""
    if interpolation != "linear_border":
        t = t.clamp(0, size - 1)
    if interpolation == "nearest_neighbor":
        t = (t + 0.5).floor()
    return (1 - (t[:, None] - torch.arange(size, device=t.device)).abs()).relu()


def continuous_conv(
    features,
    filters,
    inp_positions,
    out_positions,
    extents,
    index,
    row_splits,
    offset=None,
    importance=None,
    neighbors_importance=None,
    coordinate_mapping="ball_to_cube_radial",
    interpolation="linear",
    align_corners=True,
    normalize=False,
    window=None,
    transposed=False,
    period=None,
):
    """One filter matrix for each edge, in float64."""
    i, j, dimensions = rows_of(row_splits), index.long(), inp_positions.size(1)
    centre, other, centres = (j, i, len(features)) if transposed else (i, j, len(out_positions))
    extents = torch.as_tensor(extents, dtype=torch.float64, device=features.device)
    extents = (extents if extents.dim() == 2 else extents.reshape(-1, 1)).expand(
        centres, dimensions
    )
    displacement = inp_positions.double()[j] - out_positions.double()[i]
    if period is not None:
        displacement = nearest_image(displacement, period)
    q = 2 * (-displacement if transposed else displacement) / extents[centre]

    # Missing axes have one cell, and the points lie at its centre.
    pad = partial(torch.nn.functional.pad, pad=(0, 3 - dimensions))
    filters = filters[(None,) * (3 - dimensions)]
    u = to_cube(pad(q), coordinate_mapping) / 2
    sizes = filters.shape[:3][::-1]
    k = u.new_tensor(sizes)
    shift = 0 if offset is None else pad(offset)
    t = (u + 0.5) * (k - 1) + 0 * shift if align_corners else k * u + (k - 1) / 2 + shift
    wx, wy, wz = (cell_weights(t[:, axis], sizes[axis], interpolation) for axis in range(3))

    weight = q.new_ones(len(j)) if neighbors_importance is None else neighbors_importance.double()
    if window is not None:
        weight = weight * WINDOWS[window](_root(q.square().sum(1)).clamp_max(1))
    if normalize:
        sums = q.new_zeros(centres).index_add(0, centre, weight)
        weight = weight / torch.where(sums == 0, 1, sums)[centre]
    if importance is not None:
        weight = weight * importance[other]

    cells = torch.einsum("ea,eb,ec->eabc", wz, wy, wx).flatten(1)
    matrices = cells @ filters.double().flatten(3).flatten(0, 2)
    terms = (features.double()[j, :, None] * matrices.unflatten(1, filters.shape[3:])).sum(1)
    return q.new_zeros(len(out_positions), filters.shape[4]).index_add(
        0, i, weight[:, None] * terms
    )


def basis_conv(features, filters, basis, index, row_splits):
    terms = basis.double()[:, :, None] * features.double()[index.long(), None]
    patches = terms.new_zeros(len(row_splits) - 1, *terms.shape[1:])
    patches = patches.index_add(0, rows_of(row_splits), terms)
    return patches.flatten(1) @ filters.double().flatten(0, 1)


def integral_image(image, pad=False, squared=False):
    wide = image.double() if image.is_floating_point() else image.long()
    table = (wide * wide if squared else wide).cumsum(-1).cumsum(-2)
    return torch.nn.functional.pad(table, (int(pad), 0, int(pad), 0))


def box_sum(table, boxes):
    """Boxes are shared or given for every image."""
    padded = torch.nn.functional.pad(table, (1, 0, 1, 0)).flatten(-2)
    x1, y1, x2, y2 = boxes.long().expand(*table.shape[:-2], -1, 4).unbind(-1)
    a, b, c, d = (
        padded.gather(-1, y * (table.size(-1) + 1) + x) for y in (y1, y2) for x in (x1, x2)
    )
    return torch.where((x1 < x2) & (y1 < y2), d - c - b + a, 0)


def box_filter(image, height, width):
    """Adds shifted copies of the image, in float64."""

    def along_rows(x, size):
        length = x.size(-1)
        before, after = min(size // 2, length), min((size - 1) // 2, length)
        padded = torch.nn.functional.pad(x, (before, after))
        return sum(padded[..., i : i + length] for i in range(before + after + 1))

    def sums(x):
        return along_rows(along_rows(x.mT, height).mT, width)

    return sums(image.double()) / sums(torch.ones_like(image, dtype=torch.float64))


def csr_spmv(crow_indices, col_indices, values, x):
    """One term for each entry, in float64."""
    terms = values.double().view(-1, *[1] * (x.dim() - 1)) * x.double()[col_indices.long()]
    return terms.new_zeros(len(crow_indices) - 1, *x.shape[1:]).index_add(
        0, rows_of(crow_indices), terms
    )


def unpacked(packed, bits, length=None):
    """As int64. NumPy does the unpacking."""
    array = packed.cpu().numpy()
    if bits == 1:
        array = np.unpackbits(array.view(np.uint8), axis=-1)
    elif bits == 4:
        array = np.stack([array << 4 >> 4, array >> 4], -1).reshape(
            *array.shape[:-1], 2 * array.shape[-1]
        )
    return torch.from_numpy(array[..., :length].astype(np.int64))


def quantized_product(a, b, a_scale, b_scale, bias, bits=8):
    """a has 8 bits, and b one scale for each row or for each of its equal groups."""
    weights = unpacked(b, bits) * b_scale.repeat_interleave(a.size(1) // b_scale.size(1), 1)
    return (a.double() @ weights.T) * a_scale[:, None] + bias


def hamming(a, b, length=None):
    a, b = (unpacked(x, 1, length).double() for x in (a, b))
    return (a @ (1 - b).T + (1 - a) @ b.T).long()


def hamming_topk(queries, database, k):
    distances, indices = hamming(queries, database).sort(stable=True)
    return distances[..., :k], indices[..., :k]


def farthest_points(points, counts, row_splits, starts):
    """The quadratic loop, in the positions' own type."""
    picked = []
    for first, cloud, count, start in zip(
        row_splits.tolist(),
        points.detach().split(row_splits.diff().tolist()),
        counts,
        starts,
        strict=False,
    ):
        cloud, own = cloud.numpy(), []
        distance = np.full(len(cloud), np.inf, cloud.dtype)
        for _ in range(min(count, len(cloud))):
            own.append(distance.argmax() if own else start)
            distance = np.minimum(distance, norm(cloud - cloud[own[-1]], "L2"))
            distance[own[-1]] = -1
        picked.append(first + torch.tensor(own, dtype=torch.int64))
    return torch.cat([row_splits[:0].long(), *picked]), splits_of([len(own) for own in picked])


def voxels(points, voxel_size, row_splits):
    """Centroids, their row splits and the members' lists, in the order of the first members."""
    members = {}
    cells = (points.detach().double() / voxel_size).floor().tolist()
    for i, (cloud, cell) in enumerate(zip(rows_of(row_splits).tolist(), cells, strict=True)):
        members.setdefault((cloud, *cell), []).append(i)
    index = torch.tensor([i for row in members.values() for i in row], dtype=torch.int64)
    splits = splits_of([len(row) for row in members.values()])
    sizes = [sum(key[0] == cloud for key in members) for cloud in range(len(row_splits) - 1)]
    return segment_reduce(points.double()[index], splits, "mean"), splits_of(sizes), index, splits


def voxels_by_first_member(centroids, row_splits, index, splits):
    order = index[splits[:-1]].argsort()
    edges = index[splits[:-1]][rows_of(splits)].argsort(stable=True)
    lengths = splits.diff()[order]
    return centroids[order], row_splits, index[edges], torch.cat([splits[:1], lengths.cumsum(0)])


def knn_interpolate(features, points, queries, k):
    distance, index, row_splits = search(points, queries, k=k)
    weights = (1 / distance).unsqueeze(1)
    sums = segment_reduce(weights * features[index], row_splits)
    return sums / segment_reduce(weights, row_splits)
