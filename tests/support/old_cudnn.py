"""A stand-in for the convolution of cuDNN 7.6.5, which gave -inf for NaN at some shapes. It runs on the CPU.

The report gave one boundary at a time. Where it gave two for one kernel, the stand-in needs both.
"""

import contextlib
import warnings

import torch

# kernel size, stride, the largest shape that is right, and the next, which is wrong
BOUNDARIES = [
    (3, 1, (8, 74), (8, 75)),
    (1, 2, (1, 8), (2, 8)),
    (3, 2, (10, 15), (11, 15)),
    (3, 2, (11, 14), (11, 15)),
]


def loses_nan(image, weight, stride):
    if image.dim() != 4 or image.dtype != torch.float32:
        return False
    height, width = image.shape[2:]
    faulty = {(3, 1): width >= 75, (1, 2): height >= 2, (3, 2): height >= 11 and width >= 15}
    return faulty.get((weight.shape[-1], stride[0]), False)


def install(spoil=lambda out, image: out.masked_fill_(out.isnan(), -torch.inf)):
    """Take the place of the CPU's kernel, below everything that whynan hooks, for as long as the result is kept."""

    def convolution(image, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
        geometry = (stride, padding, dilation, transposed, output_padding, groups)
        out = torch._convolution(image, weight, bias, *geometry, False, False, True, True)
        return spoil(out, image) if not transposed and loses_nan(image, weight, stride) else out

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("convolution", convolution, "CPU")
    return library


@contextlib.contextmanager
def old_cudnn(**options):
    library = install(**options)
    try:
        yield
    finally:
        library._destroy()
