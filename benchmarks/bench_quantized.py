"""Quantized products and layers, and nearest binary codes."""

from collections.abc import Iterator
from functools import partial

import torch
from harness import Bench, Call, dimensions, table
from results import Row
from torch import Tensor

from torch_ops import hamming_topk, nn, quantized_inner_product, unpack_bits

SHAPES = [*((m, 14336, 4096) for m in (1, 16, 32, 256)), (4096, 4096, 4096), (8192, 8192, 8192)]
CODES = 1_000_000


def random_bytes(bench: Bench, rows: int, size: int) -> Tensor:
    return torch.randint(-128, 128, (rows, size), dtype=torch.int8, device=bench.device)


@table("cuda")
def products(bench: Bench) -> Iterator[Row]:
    for m, n, k in SHAPES:
        shape, a, b = dimensions(m, n, k), random_bytes(bench, m, k), random_bytes(bench, n, k)
        # It refuses 16 rows or fewer.
        peers: dict[str, Call] = {"`_int_mm`": partial(torch._int_mm, a, b.T)} if m > 16 else {}
        yield bench.row(f"int8 product, {shape}", partial(quantized_inner_product, a, b), peers)

        rand = partial(torch.rand, device=bench.device)
        x, weight = (torch.randn_like(side, dtype=torch.bfloat16) for side in (a, b))
        floats = {"bfloat16 `matmul`": bench.cold(partial(torch.matmul, x, weight.T))}
        scaled = partial(quantized_inner_product, a, out_dtype=torch.bfloat16, a_scale=rand(m))
        nibbles = random_bytes(bench, n, k // 2)
        calls: dict[str, Call] = {
            "scaled int8 product": partial(scaled, b, b_scale=rand(n)),
            "scaled 4-bit product": partial(
                scaled, nibbles, bits=4, a_bits=8, b_scale=rand(n, k // 128), group_size=128
            ),
        }
        for bits, packed in ((8, b), (4, nibbles)):
            for activations, label in (("float", ""), ("int8", ", int8 activations")):
                layer = nn.QuantizedLinear(k, n, False, bits, bench.device, activations=activations)
                layer.weight.copy_(packed)
                calls[f"{bits}-bit layer{label}"] = partial(layer, x)
        for name, call in calls.items():
            yield Row(f"{name}, {shape}", bench.cold(call), floats)


def codes_row(bench: Bench, queries: Tensor, database: Tensor, peers: dict[str, Call]) -> Row:
    name = f"ten nearest of a million 1,024-bit codes, for {len(queries):,}"
    return bench.row(name, partial(hamming_topk, queries, database, 10), peers)


@table("cuda")
def codes(bench: Bench) -> Iterator[Row]:
    def by_matmul(queries: Tensor, database: Tensor) -> object:
        return (queries @ database.T).topk(10)

    database = random_bytes(bench, CODES, 128).byte()
    signs = 2 * unpack_bits(database).half() - 1
    for count in (1, 32, 1024):
        queries = random_bytes(bench, count, 128).byte()
        peer = partial(by_matmul, 2 * unpack_bits(queries).half() - 1, signs)
        yield codes_row(bench, queries, database, {"float16 `matmul`, `topk`": peer})


@table("cpu")
def beside_mm(bench: Bench) -> Iterator[Row]:
    for m, n, k in (SHAPES[0], SHAPES[2], (2048, 2048, 2048)):
        a, b = random_bytes(bench, m, k), random_bytes(bench, n, k)
        peers: dict[str, Call] = {
            "`_int_mm`": partial(torch._int_mm, a, b.T),
            "float32 `mm`": partial(torch.mm, a.float(), b.float().T),
        }
        ours = partial(quantized_inner_product, a, b)
        yield bench.row(f"int8 product, {dimensions(m, n, k)}", ours, peers)


@table("cpu")
def beside_faiss(bench: Bench) -> Iterator[Row]:
    import faiss

    database, index = random_bytes(bench, CODES, 128).byte(), faiss.IndexBinaryFlat(1024)
    index.add(database.numpy())
    for count in (1, 256):
        queries = random_bytes(bench, count, 128).byte()
        peer = partial(index.search, queries.numpy(), 10)
        yield codes_row(bench, queries, database, {"faiss": peer})
