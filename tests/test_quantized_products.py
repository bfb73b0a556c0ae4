import itertools
import random

import numpy as np
import pytest
import references
import torch
from references import assert_matches, unpacked

from torch_ops import hamming_topk, pack_int4, quantized_inner_product

BYTES = (torch.int8, torch.uint8)
each_pair = pytest.mark.parametrize(
    ("a_type", "b_type"), list(itertools.product(BYTES, BYTES)), ids=str
)


def random_bytes(*shape, dtype=torch.uint8):
    return torch.randint(256, shape).to(dtype)


def product(device, *operands, **options):
    def moved(x):
        return x.to(device) if torch.is_tensor(x) else x

    torch.use_deterministic_algorithms(True)  # so that an output that is never written shows
    try:
        return quantized_inner_product(
            *map(moved, operands), **{k: moved(v) for k, v in options.items()}
        ).cpu()
    finally:
        torch.use_deterministic_algorithms(False)


def exact(a, b):
    """float64 holds these sums exactly, and multiplies faster than int64."""
    return (a.double() @ b.double().T).long()


@each_pair
def test_small_and_empty_shapes(a_type, b_type, device):
    for m, n, k in itertools.product([0, 1, 7, 16, 17, 33], repeat=3):
        a, b = random_bytes(m, k, dtype=a_type), random_bytes(n, k, dtype=b_type)
        out = product(device, a, b)
        assert out.dtype == torch.int32
        assert np.array_equal(out, a.numpy().astype(np.int64) @ b.numpy().astype(np.int64).T)


@each_pair
@pytest.mark.parametrize("rows", [2, 40])
def test_extremes(rows, a_type, b_type, device):
    a, b = (
        torch.tensor([torch.iinfo(t).min, torch.iinfo(t).max] * rows, dtype=t)[:, None].repeat(
            1, 64
        )
        for t in (a_type, b_type)
    )
    assert_matches(product(device, a, b), exact(a, b))
    assert (
        product(
            device,
            torch.full((64,), 255, dtype=torch.uint8),
            torch.full((64,), 127, dtype=torch.int8),
        )
        == 2_072_640
    )


@pytest.mark.parametrize("rows", [1, 20])
def test_long_rows(rows, device):
    a = torch.full((rows, 131_072), -128, dtype=torch.int8)
    for options in ({}, {"out_dtype": torch.int32}):
        with pytest.raises(RuntimeError, match=r"at most 131071 .* out_dtype=torch\.int64"):
            product(device, a, a, **options)
    assert (product(device, a, a, out_dtype=torch.int64) == 2**31).all()
    assert (product(device, a[:, 1:], a[:, 1:]) == 2**31 - 2**14).all()
    assert (product(device, a, a, torch.tensor([5])) == 2**31 + 5).all()
    assert (product(device, a, a, a_scale=0.5, b_zero_point=127) == 2**17 * 64 * 255).all()


@pytest.mark.seeds(60)
def test_random_integer_products(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    m, n, k = (rng.randint(1, rng.choice([8, 70, 700])) for _ in range(3))
    k = rng.choice([k, 32 * k])
    a_bits, bits = rng.choice([(8, 8), (8, 8), (8, 4), (4, 4), (1, 1)])
    a, b = (
        random_bytes(rows, -(-k * count // 8), dtype=rng.choice(BYTES))
        for rows, count in ((m, a_bits), (n, bits))
    )
    options = {"bits": bits, "a_bits": a_bits, "length": k}
    if bits == 1:
        b = b.view(a.dtype)
        options["dot"] = rng.random() < 0.5
        expected = (
            k - 2 * references.hamming(a, b, k) if options["dot"] else references.hamming(a, b, k)
        )
    else:
        values = {"a": unpacked(a, a_bits, k), "b": unpacked(b, bits, k)}
        for name, x in (("a", a), ("b", b)):
            if rng.random() < 0.4:
                zero = options[f"{name}_zero_point"] = random_bytes(
                    rng.choice([1, len(x)]), dtype=x.dtype
                )
                values[name] = values[name] - zero[:, None]
        expected = exact(*values.values())
    assert_matches(product(device, a, b, **options), expected)
    c = torch.randint(-(2**50), 2**50, rng.choice([(n,), (m, 1), (m, n)]))
    assert_matches(product(device, a, b, c, **options), expected + c)


@pytest.mark.parametrize("shape", [(2100, 4500, 400), (300, 9001, 1280)], ids=str)
@pytest.mark.parametrize(
    ("bits", "a_type", "b_type"),
    [(1, torch.uint8, torch.uint8), *((8, *pair) for pair in itertools.product(BYTES, BYTES))],
    ids=str,
)
def test_many_tiles(bits, a_type, b_type, shape, device):
    m, n, k = shape
    a, b = (
        random_bytes(m, k // (9 - bits), dtype=a_type),
        random_bytes(n, k // (9 - bits), dtype=b_type),
    )
    assert_matches(
        product(device, a, b, bits=bits), exact(a, b) if bits == 8 else references.hamming(a, b)
    )


@pytest.mark.parametrize("shape", [(3, 37), (50, 130), (600, 1028)], ids=str)
@pytest.mark.parametrize(
    "dtype", [None, torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.uint8], ids=str
)
def test_scaled_outputs(dtype, shape, device):
    """The scales are powers of two, so every rounding is the last one."""
    a, b = (random_bytes(rows, 96, dtype=torch.int8) for rows in shape)
    a_scale, b_scale = (2.0 ** torch.randint(-6, -3, (rows,)) for rows in shape)
    bias = torch.randint(-50, 50, shape[1:]) / 2
    expected = exact(a.long() - 3, b).double() * a_scale[:, None] * b_scale + bias
    if dtype in BYTES:
        expected = expected.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    out = product(
        device, a, b, out_dtype=dtype, a_scale=a_scale, b_scale=b_scale, a_zero_point=3, bias=bias
    )
    torch.testing.assert_close(out, expected.to(dtype or torch.float32), rtol=0, atol=0)


@pytest.mark.seeds(40)
def test_random_groups(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    m, n = rng.choice([(1, 50), (8, 16), (19, 70), (400, 801), (130, 9000)])
    size, k = rng.choice([7, 32, 128, 128, 200, 256]), rng.choice([300, 512, 1025, 2560])
    a, b = (
        random_bytes(m, k, dtype=rng.choice(BYTES)),
        random_bytes(n, (k + 1) // 2, dtype=rng.choice(BYTES)),
    )
    options = {"b_scale": torch.rand(n, -(-k // size), requires_grad=True)}
    left, right = a.double(), unpacked(b, 4, k).double()
    if rng.random() < 0.3:
        options["a_zero_point"] = random_bytes(m, dtype=a.dtype)
        left = left - options["a_zero_point"][:, None]
    if rng.random() < 0.3:
        options["b_zero_point"] = torch.randint(8, options["b_scale"].shape, dtype=b.dtype)
        right = right - options["b_zero_point"].repeat_interleave(size, 1)[:, :k]
    expected = left @ (right * options["b_scale"].repeat_interleave(size, 1)[:, :k]).T
    out = product(device, a, b, bits=4, a_bits=8, group_size=size, **options)
    assert_matches(out, expected)
    assert_matches(
        *(torch.autograd.grad(y.square().sum(), options["b_scale"])[0] for y in (out, expected))
    )


def test_batches_and_vectors(device):
    a, b = random_bytes(2, 3, 4, 20), random_bytes(5, 20)
    for left, right in itertools.product((a, a[0, 0, 0]), (b, b[0])):
        assert_matches(product(device, left, right), torch.inner(left.long(), right.long()))
    scale = torch.rand(2, 3, 4)
    assert_matches(
        product(device, a, b, a_scale=scale), torch.inner(a.long(), b.long()) * scale[..., None]
    )


def test_narrow_outputs_saturate(device):
    a, b = (
        torch.tensor([[100], [-100], [1]], dtype=torch.int8),
        torch.tensor([100], dtype=torch.int8),
    )
    assert product(device, a, b, out_dtype=torch.int8).tolist() == [127, -128, 100]
    assert product(device, a, b, out_dtype=torch.uint8).tolist() == [255, 0, 100]
    c = torch.tensor([2**63 - 5, -(2**63) + 5, 2**40])
    assert product(device, a, b, c).tolist() == [2**63 - 1, -(2**63), 2**40 + 100]
    assert product(device, a, b, c, out_dtype=torch.int32).tolist() == [
        2**31 - 1,
        -(2**31),
        2**31 - 1,
    ]


def test_padding_is_ignored(device):
    a, b = torch.tensor([[0xFF, 0xAB], [0x00, 0x55]], dtype=torch.uint8)
    assert product(device, a, b, bits=1, length=9) == 9
    assert product(device, a, b, bits=1, length=9, dot=True) == -9
    nibbles = pack_int4(torch.tensor([-8, 7, -8, 5]))
    assert product(device, nibbles, nibbles, bits=4, length=3) == 177


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("bits must be 8, 4 or 1, got 2", {"bits": 2}),
        ("dot is only for bits=1", {"dot": True}),
        ("groups must have bits=4", {"b_scale": torch.ones(3, 2)}),
        ("Pass group_size", {"bits": 4, "b_scale": torch.ones(3, 5)}),
        (r"a must have shape \[rows, 7\]", {"bits": 1, "length": 56}),
        (r"c must broadcast to \[3, 3\]", {"c": torch.ones(2, dtype=torch.int32)}),
        ("a_zero_point must have dtype int8 or .* got float32", {"a_zero_point": torch.ones(3)}),
        ("from 0 to 255, got -1", {"b_zero_point": -1}),
    ],
)
def test_bad_options(message, options):
    with pytest.raises((RuntimeError, ValueError), match=message):
        quantized_inner_product(random_bytes(3, 8), random_bytes(3, 8), **options)


@pytest.mark.seeds(50)
def test_random_nearest_codes(seed, device):
    """Short or sparse codes are full of ties."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    size, count = (
        rng.choice([0, 1, 8, 13, 48, 128, 144, 600]),
        rng.choice([1, 63, 65, 3000, 20_000]),
    )
    mask = rng.choice([1, 255])
    queries, database = (
        random_bytes(rng.choice([1, 3, 9, 40, 300]), size) & mask,
        random_bytes(count, size) & mask,
    )
    k = min(count, rng.choice([1, 10, 100, 1024, 1025, count]))
    for ours, right in zip(
        hamming_topk(queries.to(device), database.to(device), k),
        references.hamming_topk(queries, database, k),
        strict=True,
    ):
        assert_matches(ours, right)


@pytest.mark.parametrize("k", [1, 7])
def test_nearest_codes_in_large_buckets(k, device):
    queries, database = random_bytes(2, 3, 4), random_bytes(1_000_003, 4)
    database[-1] = queries[0, 0]
    for ours, right in zip(
        hamming_topk(queries.to(device), database.to(device), k),
        references.hamming_topk(queries, database, k),
        strict=True,
    ):
        assert_matches(ours, right)


@pytest.mark.cuda
def test_nearest_codes_in_batches_of_queries():
    queries, database = random_bytes(1500, 16), random_bytes(30_000, 16)
    torch.testing.assert_close(
        [x.cpu() for x in hamming_topk(queries.cuda(), database.cuda(), 600)],
        list(hamming_topk(queries, database, 600)),
    )


@pytest.mark.cuda
@pytest.mark.large
@pytest.mark.parametrize("rows", [1, 128])
def test_past_2_to_the_31_elements(rows):
    a, b = (
        random_bytes(rows, 128).cuda(),
        torch.zeros(2**24 + 5, 128, dtype=torch.uint8, device="cuda"),
    )
    b[-1] = a[-1]
    out = quantized_inner_product(a, b)
    assert_matches(out[:, -1:], exact(a, b[-1:]))
    assert out[:, :-1].amax() == 0
    assert hamming_topk(a, b, 2)[1][-1].tolist() == [len(b) - 1, 0]
