from functools import partial

import references
import torch
from torch import Tensor

import torch_ops
from operators.entry import FLOATS, Operator, changed, ops, randn


def images_sample(size):
    return {"image": randn(2, size, 2 * size + size // 3)}


def integral_image(image: Tensor):
    return torch_ops.integral_image(image)


def padded_squares(image: Tensor):
    return torch_ops.integral_image(image, None, True, True)


def box_filter(image: Tensor):
    return torch_ops.box_filter(image, (3, 6))


def replicated_volume(image: Tensor):
    return torch_ops.box_filter(image, (2, 3, 3), "replicate")


def pooled_volume(image):
    if image.numel() == 0:
        return image
    padded = torch.nn.functional.pad(image[None], (1, 1, 1, 1, 1, 0), "replicate")
    return padded.unfold(-3, 2, 1).unfold(-3, 3, 1).unfold(-3, 3, 1).mean((-3, -2, -1))[0]


BAD_IMAGES = {
    r"image must have shape \[..., H, W\]": lambda x: {"image": x["image"].flatten()},
    "image must have dtype .* got complex64": lambda x: {"image": x["image"].cfloat()},
}


def images_entry(call, reference, op, *options):
    return Operator(
        name=call.__name__,
        sample=images_sample,
        call=call,
        reference=reference,
        raw=lambda image: (op, (image, *options)),
        payload=("image",),
        long_sum=lambda n: {"image": torch.full((n // 500, 500), 0.1)},
        bad=BAD_IMAGES,
    )


def boxes_sample(size):
    x, y = (torch.randint(side + 1, (2, 3 * size, 2)).sort().values for side in (size + 2, size))
    return {"table": randn(2, size, size + 2), "boxes": torch.stack([x, y], -1).flatten(-2)}


def box_sum(table: Tensor, boxes: Tensor):
    return torch_ops.box_sum(table, boxes)


BOXES_OUTSIDE = {
    r"x from 0 to 15 and y from 0 to 13, but box 2 of image 0 is \[-1, ": changed(
        "boxes", (0, 2, 0), -1
    ),
    r"box 0 of image 1 is .*, 14\]": changed("boxes", (1, 0, 3), 14),
    r"box 1 of image 1 is .* 4294967297,": changed("boxes", (1, 1, 2), 2**32 + 1),
}


OPERATORS = [
    images_entry(integral_image, references.integral_image, ops.integral_image.default),
    images_entry(
        padded_squares,
        partial(references.integral_image, pad=True, squared=True),
        ops.integral_image.default,
        None,
        True,
        True,
    ),
    images_entry(
        box_filter,
        partial(references.box_filter, height=3, width=6),
        ops.box_filter.default,
        [3, 6],
    ),
    Operator(
        name="replicated_volume",
        sample=lambda size: {"image": randn(3, size, size + 2)},
        call=replicated_volume,
        reference=pooled_volume,
        raw=lambda image: (ops.box_filter.default, (image, [2, 3, 3], "replicate")),
        payload=("image",),
        bad={r"shape \[..., D, H, W\] beside three": lambda x: {"image": x["image"][0]}},
    ),
    Operator(
        name="box_sum",
        sample=boxes_sample,
        call=box_sum,
        reference=references.box_sum,
        raw=lambda *inputs: (ops.box_sum.default, inputs),
        payload=("table",),
        long_sum=lambda n: {
            "table": torch.rand(2, 2),
            "boxes": torch.tensor([0, 0, 1, 1]).repeat(n, 1),
        },
        dtypes=FLOATS[:2],
        bad={
            **BOXES_OUTSIDE,
            "boxes must have dtype int32 or int64, got float32": lambda x: {
                "boxes": x["boxes"].float()
            },
            r"boxes must have shape \[K, 4\]": lambda x: {"boxes": x["boxes"][..., :3]},
            r"leading axes \[1\]": lambda x: {"table": x["table"][:1]},
            "table must have dtype .* got float16": lambda x: {"table": x["table"].half()},
        },
        unchecked=list(BOXES_OUTSIDE.values()),
    ),
]
