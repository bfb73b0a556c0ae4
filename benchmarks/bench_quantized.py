"""Quantized products and nearest codes beside torch and faiss, all measured in the same run."""

from functools import partial

import torch
from harness import cpu_time, microseconds, print_head, print_row
from torch import Tensor

from torch_ops import hamming_topk, nn, quantized_inner_product, unpack_bits

SHAPES = [(1, 14336, 4096), (32, 14336, 4096), (256, 14336, 4096), (4096,) * 3, (8192,) * 3]


def random_bytes(rows: int, size: int, device: str = "cuda") -> Tensor:
    return torch.randint(-128, 128, (rows, size), dtype=torch.int8, device=device)


def products() -> None:
    columns = ("int8", "_int_mm", "ratio", "scaled", "bfloat16 matmul", "ratio", "4-bit b", "layer")
    print_head("Quantized products, µs", "M x N x K", *columns)
    for m, n, k in SHAPES:
        a, b = random_bytes(m, k), random_bytes(n, k)
        ours = microseconds(partial(quantized_inner_product, a, b))
        peer = microseconds(partial(torch._int_mm, a, b.T)) if m > 16 else None
        rand = partial(torch.rand, device="cuda")
        scaled = partial(quantized_inner_product, out_dtype=torch.bfloat16, a_scale=rand(m))
        eight = microseconds(partial(scaled, a, b, b_scale=rand(n)))
        four = microseconds(
            partial(scaled, a, random_bytes(n, k // 2), bits=4, a_bits=8, b_scale=rand(n, k // 128))
        )
        x, weight = (torch.randn(rows, k, dtype=torch.bfloat16, device="cuda") for rows in (m, n))
        floats = microseconds(partial(torch.matmul, x, weight.T))
        layer = nn.QuantizedLinear(k, n, bias=False, device="cuda")
        layer.weight.copy_(b)
        print_row(
            f"{m} x {n} x {k}",
            ours,
            peer or "",
            peer / ours if peer else "",
            eight,
            floats,
            floats / eight,
            four,
            microseconds(partial(layer, x)),
        )


def nearest() -> None:
    def by_matmul(queries: Tensor, database: Tensor) -> object:
        return (queries @ database.T).topk(10)

    title = "Ten nearest of a million 1,024-bit codes, µs"
    print_head(title, "queries", "ours", "float16 matmul and topk", "ratio")
    database = random_bytes(1_000_000, 128).byte()
    signs = 2 * unpack_bits(database).half() - 1
    for count in (1, 32, 1024):
        queries = random_bytes(count, 128).byte()
        ours = microseconds(partial(hamming_topk, queries, database, 10))
        peer = microseconds(partial(by_matmul, 2 * unpack_bits(queries).half() - 1, signs))
        print_row(str(count), ours, peer, peer / ours)


def on_cpu() -> None:
    import faiss  # only this part needs it

    threads = f"CPU, {torch.get_num_threads()} threads, ms"
    print_head(f"Products, {threads}", "M x N x K", "int8", "_int_mm", "float32 mm")
    for m, n, k in [*SHAPES[:3], (2048,) * 3]:
        a, b = random_bytes(m, k, "cpu"), random_bytes(n, k, "cpu")
        calls = (
            partial(quantized_inner_product, a, b),
            partial(torch._int_mm, a, b.T),
            partial(torch.mm, a.float(), b.float().T),
        )
        print_row(f"{m} x {n} x {k}", *(cpu_time(call, 5) for call in calls))

    print_head(
        f"Ten nearest of a million 1,024-bit codes, {threads}", "queries", "ours", "faiss", "ratio"
    )
    database, index = random_bytes(1_000_000, 128, "cpu").byte(), faiss.IndexBinaryFlat(1024)
    index.add(database.numpy())
    for count in (1, 32, 256):
        queries = random_bytes(count, 128, "cpu").byte()
        ours = cpu_time(partial(hamming_topk, queries, database, 10), 3)
        peer = cpu_time(partial(index.search, queries.numpy(), 10), 3)
        print_row(str(count), ours, peer, peer / ours)


if __name__ == "__main__":
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        products()
        nearest()
    on_cpu()
