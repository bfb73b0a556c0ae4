"""The inputs on which the times of peers.json were recorded. Changing a tensor voids those."""

import torch
from torch import Tensor

SPACING = 0.05
EXTENT = 0.225  # filter diameter of the pretrained fluid network: about 45 neighbours


def fluid_block(side: int, shuffled: bool = True, seed: int = 0) -> Tensor:
    """side**3 particles on a jittered lattice. Shuffled, as in a fluid that has mixed."""
    rng = torch.Generator().manual_seed(seed)
    axis = torch.arange(side, dtype=torch.float32)
    points = torch.cartesian_prod(axis, axis, axis)
    points = (points + 0.6 * (torch.rand(points.shape, generator=rng) - 0.5)) * SPACING
    return points[torch.randperm(len(points), generator=rng)] if shuffled else points


def tank(width: float, height: float, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Wall particles and inward normals of the box [0, width] x [0, height] x [0, width]."""
    rng = torch.Generator().manual_seed(seed)
    size = torch.tensor([width, height, width])
    step = 0.03215  # the wall density that the fluid network was trained with
    points, normals = [], []
    for axis in range(3):
        others = [a for a in range(3) if a != axis]
        face = torch.cartesian_prod(*(torch.arange(step / 2, float(size[a]), step) for a in others))
        for wall, inward in ((0.0, 1.0), (float(size[axis]), -1.0)):
            p = torch.full((len(face), 3), wall)
            p[:, others] = face + 0.2 * step * (torch.rand(face.shape, generator=rng) - 0.5)
            n = torch.zeros_like(p)
            n[:, axis] = inward
            points.append(p)
            normals.append(n)
    return torch.cat(points), torch.cat(normals)


def csr(rows: Tensor, cols: Tensor, m: int, n: int) -> Tensor:
    """Random values at these places, each taken once."""
    keys = torch.unique(rows * n + cols)
    crow = torch.zeros(m + 1, dtype=torch.int64, device=keys.device)
    crow[1:] = torch.bincount(keys // n, minlength=m).cumsum(0)
    values = torch.randn(len(keys), device=keys.device)
    return torch.sparse_csr_tensor(crow.int(), (keys % n).int(), values, (m, n))


def _stencil(shape: tuple[int, ...], offsets: Tensor, dof: int, device: str) -> Tensor:
    size = torch.tensor(shape, device=device)
    strides = torch.tensor(torch.empty(shape, device="meta").stride(), device=device)
    nodes = torch.cartesian_prod(*(torch.arange(s, device=device) for s in shape))
    rows, cols = [], []
    for offset in offsets.to(device):
        inside = ((nodes + offset >= 0) & (nodes + offset < size)).all(1)
        r = (nodes[inside] * strides).sum(1)
        c = r + (offset * strides).sum()
        rows += [r * dof + i for i in range(dof) for _ in range(dof)]
        cols += [c * dof + j for _ in range(dof) for j in range(dof)]
    return csr(torch.cat(rows), torch.cat(cols), len(nodes) * dof, len(nodes) * dof)


def sparse_matrix(name: str, device: str) -> Tensor:
    """One of MATRICES, as a float32 CSR tensor with int32 indices."""
    torch.manual_seed(0)
    cube = torch.cartesian_prod(*[torch.arange(-1, 2)] * 3)

    def uniform(high: int, count: int) -> Tensor:
        return torch.randint(high, (count,), device=device)

    if name == "laplace5":
        cross = torch.tensor([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
        return _stencil((3000, 3000), cross, 1, device)
    if name == "stencil27":
        return _stencil((128, 128, 128), cube, 1, device)
    if name == "elasticity":
        return _stencil((64, 64, 64), cube, 3, device)
    if name == "rmat":  # power-law graph, Graph500 quadrant weights, many empty rows
        rows = cols = torch.zeros(16 << 21, dtype=torch.int64, device=device)
        for _ in range(21):
            u = torch.rand(len(rows), device=device)
            rows = 2 * rows + (u >= 0.76)
            cols = 2 * cols + (((u >= 0.57) & (u < 0.76)) | (u >= 0.95))
        return csr(rows, cols, 1 << 21, 1 << 21)
    if name == "uniform":
        n = 2_000_000
        return csr(uniform(n, 16 * n), uniform(n, 16 * n), n, n)
    if name == "wide":
        return csr(uniform(4000, 12_000_000), uniform(1_000_000, 12_000_000), 4000, 1_000_000)
    if name == "pruned":  # a linear layer at 90% sparsity
        rows, cols = (torch.rand(14336, 4096, device=device) < 0.1).nonzero().unbind(1)
        return csr(rows, cols, 14336, 4096)
    if name == "small":
        return _stencil((16, 16, 16), cube, 1, device)
    raise KeyError(name)


MATRICES = ("laplace5", "stencil27", "elasticity", "rmat", "uniform", "wide", "pruned", "small")


def voxel_shell(resolution: int = 512, device: str = "cpu") -> Tensor:
    """Centres of the 1,026,536 voxels on a sphere, in raster order, with 12.8 of 27 neighbours."""
    squares = (torch.arange(resolution, device=device) - resolution / 2 + 0.5) ** 2
    radius = (squares[:, None, None] + squares[:, None] + squares).sqrt()
    return ((radius <= resolution / 2) & (radius >= resolution / 2 - 1.25)).nonzero() + 0.5
