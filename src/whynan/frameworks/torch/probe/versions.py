"""The versions of the libraries behind PyTorch's kernels, as `whynan.known_faults` reads them."""

from __future__ import annotations

import torch


def library_versions(*, cuda: bool) -> dict[str, str]:
    """With `cuda`, also those of the GPU's libraries."""
    versions = {"torch": str(torch.__version__)}
    if cuda and torch.version.cuda:
        versions["CUDA"] = torch.version.cuda
        if number := torch.backends.cudnn.version():
            versions["cuDNN"] = cudnn_version(number)
    return versions


def cudnn_version(number: int) -> str:
    """cuDNN counts 7.6.5 as 7605, and from version 9 on, 9.1.0 as 90100."""
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"
