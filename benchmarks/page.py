"""What docs/performance.md says, and which rows it and its chart show.

A row is named by its title. A name that ends in ", *" stands for all its variants, and gives their
geometric mean.
"""

from typing import NamedTuple

from results import BACKWARD, COPY, COPY_FLOOR, MARGIN


class Section(NamedTuple):
    heading: str
    method: str
    rows: dict[str, str | None]  # each with its label in the chart, if it has a bar
    device: str = "cuda"
    beside: str | None = None  # a column of times that are no competitors


MILLION = "1,000,000 points"
USUAL = f"4³, 64→64, {MILLION}"
WEIGHTS = "14336 x 4096"
CODES = "ten nearest of a million 1,024-bit codes, for"

INTRODUCTION = """
`make benchmark` measures these rows and many more, and `benchmarks/report.py` writes this page from
its results. Each row has the fastest peer that has been timed on such hardware. The speed-up is
that peer's time over ours, so **below 1 we lose**.
"""

GPU_METHOD = """
GPU times are medians of CUDA-event times after two calls to warm up, with TF32 off. For images and
for sparse and quantized products each run starts with L2 flushed and the stream busy, which leaves
out the host's launch time.
"""

WIDE_METHOD = f"""
`benchmarks/wide.py` times every public function and layer, forward and with backward, on drawn
shapes, types and layouts. Calls are eager and back to back, by the wall clock, with checks that
wait for the GPU turned off where they can be. A row's floor is the time of plain torch that gives
the same result, or for one pass over memory {COPY_FLOOR} times a copy of its bytes if that is less.
It is behind from {MARGIN} times its floor on. A run takes as many rows as fit in its time.
A function is listed once for each device.
"""

SECTIONS = (
    Section(
        "Continuous convolution",
        """
        A shuffled block of fluid with about 45 neighbours to a point, given as a `Neighbors` that
        has been used before; volume-preserving, linear, with edge importance. Backward is to
        features and filters. The network's rows include its searches, and at 8,000 points eager
        calls wait for the host. The shell's million voxels and the nearest cell take one cell of 3³
        for each edge, 64→64. `basis_conv` and `KPConv` have 15 terms and 40 neighbours, 64→64.
        [kernels.md](kernels.md) says where the time goes.
        """,
        {
            f"{USUAL}, float32": "convolution, 64→64",
            f"{USUAL}{BACKWARD}, float32": "… with backward",
            f"{USUAL}, also to positions, float32": None,
            f"{USUAL}, training on forces, float32": None,
            f"{USUAL}, TF32": None,
            f"{USUAL}, float16": None,
            f"{USUAL}, bfloat16": "… in bfloat16",
            f"{USUAL}{BACKWARD}, bfloat16": None,
            f"{USUAL}, also to positions, bfloat16": None,
            "4³, 64→64, 8,000 points, float32": None,
            f"4³, 4→32, {MILLION}, float32": None,
            "fluid network, 1,000,000 particles, our layers": "fluid network step",
            f"fluid network, 8,000 particles{BACKWARD}, Open3D's layers": None,
            "fluid network, 8,000 particles, one CUDA graph": None,
            f"fluid network, 8,000 particles{BACKWARD}, one CUDA graph": None,
            f"fluid network, 8,000 particles, two steps{BACKWARD}, one CUDA graph": None,
            "basis_conv, 125,000 points, float32": None,
            "KPConv, 125,000 points, float32": None,
            f"KPConv, 125,000 points{BACKWARD}, float32": None,
            "voxel shell, lists given, bfloat16": "convolution on voxels",
            f"voxel shell, lists given{BACKWARD}, bfloat16": None,
            f"voxel shell, with the search{BACKWARD}, float16": None,
            f"nearest cell, {MILLION}, float16": None,
            f"nearest cell, {MILLION}{BACKWARD}, float16": None,
        },
    ),
    Section(
        "Neighbour search and sampling",
        "The same fluid, building included. It searches itself, with distances.",
        {
            f"radius search, {MILLION}": "radius search",
            f"16 nearest, {MILLION}": "16 nearest neighbours",
            f"45 nearest, {MILLION}": None,
            f"32 nearest within the radius, {MILLION}": None,
            "farthest 2,000 of 8,000 points": None,
            "farthest 31,250 of 125,000 points": "farthest points",
            f"farthest 4,096 of {MILLION}": None,
            f"voxels of {MILLION}": None,
        },
    ),
    Section(
        "Integral image",
        "Shapes are batch x H x W. The copy is `out.copy_(image)` between the same types.",
        {
            "integral, 1 x 1080 x 1920, uint8 → int32": None,
            "integral, 1 x 8192 x 8192, uint8 → int32": "integral image, 8192²",
            "integral, 96 x 512 x 512, float32 → float32": None,
            "box filter, 1 x 2160 x 3840, window 3": "box filter, 3 x 3",
            "box filter, 1 x 2160 x 3840, window 31": None,
        },
        beside=COPY,
    ),
    Section(
        "Sparse products",
        """
        With int32 indices, on generated matrices of up to 62M entries and on real ones from
        SuiteSparse, repeated along the diagonal to 30M. "Planned" is `CsrMatrix`, beside the better
        of cuSPARSE's two preprocessed algorithms. "Unplanned" is `csr_spmv` with `check=False`.
        """,
        {
            "planned, float32, *": "sparse product, generated",
            "planned, real matrices, *": "… real matrices",
            "unplanned, float32, *": None,
            "`A.T @ y`, *": None,
            "64 columns, *": None,
            "with both gradients, *": None,
            f"`SparseLinear`, {WEIGHTS} at 10%, batch 1": None,
            f"`SparseLinear`, {WEIGHTS} at 10%, batch 32{BACKWARD}": None,
        },
    ),
    Section(
        "Quantized products",
        "Shapes are M x N x K. A layer is `QuantizedLinear` on bfloat16, at its defaults.",
        {
            f"int8 product, 32 x {WEIGHTS}": None,
            "int8 product, 4096 x 4096 x 4096": "int8 product, 4096³",
            f"8-bit layer, 1 x {WEIGHTS}": None,
            f"8-bit layer, 256 x {WEIGHTS}": None,
            f"8-bit layer, int8 activations, 256 x {WEIGHTS}": None,
            f"4-bit layer, 1 x {WEIGHTS}": "4-bit layer, 1 row",
            f"4-bit layer, 32 x {WEIGHTS}": None,
            f"4-bit layer, 256 x {WEIGHTS}": "… 256 rows",
            f"{CODES} 1": None,
            f"{CODES} 1,024": "nearest binary codes",
        },
    ),
    Section(
        "On the CPU",
        """
        Medians by the wall clock, with `malloc` told to keep freed memory, so that neither side
        pays for fresh pages. On a shared machine they vary by a third or more from run to run, so
        a speed-up near 1 is a tie. The `mm` is only a part of the convolution's work.
        """,
        dict.fromkeys(
            (
                "convolution, 4³, 64→64, 8,000 points",
                "integral, 1 x 2160 x 3840, float32 → float32",
                "`CsrMatrix @ x`, generated matrices, *",
                "int8 product, 2048 x 2048 x 2048",
                f"{CODES} 256",
            )
        ),
        device="cpu",
    ),
)

WORST_ROWS = {"cuda": 8, "cpu": 4}
