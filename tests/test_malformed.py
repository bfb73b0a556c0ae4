"""Malformed calls straight at torch.ops, made by spoiling one argument of a good call at a time."""

import contextlib
from pathlib import Path

import pytest
import torch
from operators import OPERATORS
from test_contract import as_tuple, assert_same_bits, inputs_for, with_gradients
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ops

NAMES = [
    line.split("(")[0] for line in Path(__file__).with_name("schemas.txt").read_text().splitlines()
]


def copied(arguments):
    return {name: x.detach().clone() if torch.is_tensor(x) else x for name, x in arguments.items()}


class Recorder(TorchDispatchMode):
    """Sees the internal operators. The composite ones are added by hand."""

    def __init__(self):
        super().__init__()
        self.calls = {name: {} for name in NAMES}

    def add(self, op, args, kwargs=None):
        defaults = {a.name: a.default_value for a in op._schema.arguments}
        arguments = {**defaults, **dict(zip(defaults, args, strict=False)), **(kwargs or {})}
        kind = repr([x.dtype if torch.is_tensor(x) else x for x in arguments.values()])
        self.calls[op.name()].setdefault(kind, (op, copied(arguments)))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torch_ops":
            self.add(op, args, kwargs)
        return op(*args, **(kwargs or {}))


def good_calls(device, recorded={}):  # noqa: B006
    if device in recorded:
        return recorded[device]
    ops, x = torch.ops.torch_ops, torch.randn(6, 16, device=device)
    codes, scale = x.to(torch.int8), x[:, :1].abs()
    with Recorder() as recorder:
        for op in OPERATORS:
            inputs = inputs_for(op, device)
            with_gradients(op.call, inputs)
            recorder.add(*op.raw(*inputs.values()))
        matrix = torch_ops.CsrMatrix(x)
        recorder.add(
            ops._csr_product_into.default,
            (
                x[:, 0],
                matrix._crow_indices,
                matrix._col_indices,
                matrix._values,
                x[0],
                16,
                False,
                False,
                2.0,
                0.5,
            ),
        )
        near = torch_ops.knn_search(x[:, :3], x[:, :3], 2)
        torch_ops.invert_neighbors(near)
        for bits in (8, 4):
            layer = torch_ops.nn.QuantizedLinear(16, 3, bits=bits, device=device)
            layer(x.clone().requires_grad_()).sum().backward()
            layer.activations = "int8"
            layer(x)
        torch_ops.quantize(x, x[:, :2].abs(), codes[:, :2], group_size=8)
        torch_ops.dequantize(*torch_ops.quantize(x, dtype=torch.uint8, group_size=8))
        torch_ops.nn.KPConv(16, 2, 3, device=device)(x, x[:, :3], x[:, :3], 4.0)
        torch_ops.batch_to_row_splits(torch.arange(5, device=device) // 2)
    for op, args in (
        (ops._window, (x[:, :3], x[:, :3], scale, *near[:2], "poly6", None, None, False)),
        (ops.saturate_cast, (x, torch.int8)),
        (ops.quantize, (x, None, None, torch.int8, 8, "row", None)),
        (ops.dequantize, (codes, scale)),
        (ops.pack_bits, (x,)),
        (ops.unpack_bits, (codes.byte(), 125)),
        (ops.pack_int4, (codes,)),
        (ops.unpack_int4, (codes, 31)),
    ):
        recorder.add(op.default, args)
    return recorded.setdefault(device, recorder.calls)


def never_right(value):
    if torch.is_tensor(value):
        yield value.to(torch.complex64)
        yield value.to(torch.float8_e5m2)
        if value.dim() > 0:
            yield value.to_sparse()
    elif isinstance(value, str):
        yield from ("", "nonsense", value + " ")
    elif isinstance(value, torch.dtype):
        yield torch.complex64


def sometimes_right(value, device):
    if torch.is_tensor(value):
        yield from (
            value.to(kind)
            for kind in (torch.bool, torch.int8, torch.int64, torch.float16, torch.float64)
        )
        yield from (
            value[None],
            value[..., None],
            value.flatten(),
            value.new_zeros([]),
            value.new_zeros([0]),
        )
        for axis, size in enumerate(value.shape):
            yield from (value.narrow(axis, 0, n) for n in {0, min(size, 1), max(size - 1, 0)})
            yield torch.cat([value, value], axis)
        yield from (
            value.cpu(),
            value.flip(list(range(value.dim()))),
            ~value if value.dtype == torch.bool else -value,
        )
        if value.is_floating_point():
            yield from (torch.full_like(value, x) for x in (0, float("nan"), float("inf")))
        elif value.dtype != torch.bool:
            yield from (
                torch.full_like(value, x)
                for x in (torch.iinfo(value.dtype).min, torch.iinfo(value.dtype).max)
            )
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (-(2**63), -1, 0, 1, 3, value - 1, value + 1, 2**40, 2**63 - 1)
    elif isinstance(value, list | tuple):
        yield from ([], value[1:], [*value, *value])
        for place, item in enumerate(value):
            yield from (
                [*value[:place], other, *value[place + 1 :]]
                for other in sometimes_right(item, device)
            )
    elif value is None:
        yield from (
            -1,
            5,
            2**62,
            torch.ones(2, device=device),
            torch.ones(2, 2, dtype=torch.int64, device=device),
        )
    yield None


@pytest.mark.parametrize("name", NAMES)
def test_raises_and_lives_on(name, device):
    calls = list(good_calls(device)[name].values())
    assert calls
    for op, arguments in calls[:4]:

        def call(op=op, arguments=arguments, **changes):
            own = copied(arguments | changes)
            out = op(*own.values())
            return as_tuple(own.get("y", ()) if out is None else out)

        expected = call()
        for key, value in arguments.items():
            for bad in never_right(value):
                with pytest.raises(RuntimeError):
                    call(**{key: bad})
            for odd in sometimes_right(value, device):
                with contextlib.suppress(RuntimeError, IndexError):
                    call(**{key: odd})
            assert_same_bits(call(), expected)
