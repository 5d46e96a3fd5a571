"""The versions of the libraries behind TensorFlow's kernels, as `whynan.known_faults` reads them."""

from __future__ import annotations

import tensorflow as tf


def library_versions(*, cuda: bool) -> dict[str, str]:
    """With `cuda`, also the GPU's libraries that it was built for. Of cuDNN it only knows the major version."""
    versions = {"tensorflow": tf.__version__}
    build = tf.sysconfig.get_build_info() if cuda else {}
    names = {"cuda_version": "CUDA", "cudnn_version": "cuDNN"}
    return versions | {name: str(build[key]).removeprefix("64_") for key, name in names.items() if key in build}
