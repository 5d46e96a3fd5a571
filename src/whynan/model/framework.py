"""One row for each framework that whynan watches. Shared code reads a row instead of testing for a name."""

from __future__ import annotations

from dataclasses import dataclass

from whynan.model.options import POLICIES, Policy


@dataclass(frozen=True, kw_only=True)
class Framework:
    name: str  # in reports, and its package under `frameworks/`
    title: str  # in sentences
    module: str | None  # whose import attaches the adapter; None where the program is not Python
    versions: str  # the supported ones, in words
    policies: tuple[Policy, ...]
    # How advice is spelled.
    namespace: str  # where its array functions live
    epsilon: str = "eps"  # the keyword by which its optimizers take one
    # What a patch can count on.
    differentiates: bool = True  # otherwise gradients are written by hand, and a trial does not cover them
    repeats_calls: bool = False  # a trial makes the user's own calls again, and the next call takes any dtype
    recasts_ops: bool = False  # a trial can run recorded ops with other named inputs
    traces_libraries: bool = False  # a library's function is made of the same ops as the user's code


TORCH = Framework(
    name="torch",
    title="PyTorch",
    module="torch",
    versions="2.5 to 2.14",
    policies=POLICIES,
    namespace="torch",
    repeats_calls=True,
)
LIBTORCH = Framework(
    name="libtorch",
    title="libtorch",
    module=None,
    versions="2.13",
    policies=("stop", "skip", "continue"),
    namespace="torch",
)
TENSORFLOW = Framework(
    name="tensorflow",
    title="TensorFlow",
    module="tensorflow",
    versions="2.19 and later",
    policies=("stop", "skip", "continue"),
    namespace="tensorflow",
    recasts_ops=True,
    epsilon="epsilon",
)
KERAS = Framework(
    name="keras",
    title="Keras",
    module="keras",
    versions="3.9 and later",
    policies=("stop", "skip", "continue"),
    namespace="keras.ops",
    epsilon="epsilon",
)
JAX = Framework(
    name="jax",
    title="JAX",
    module="jax",
    versions="0.8 to 0.12",
    policies=("stop", "skip", "continue"),
    namespace="jax.numpy",
    traces_libraries=True,
)
NUMPY = Framework(
    name="numpy",
    title="NumPy",
    module="numpy",
    versions="1.22 and later",
    policies=("stop", "continue"),
    namespace="numpy",
    differentiates=False,
)

# In the order in which they are attached: each comes after those that it may build on.
FRAMEWORKS = {row.name: row for row in (NUMPY, JAX, TENSORFLOW, TORCH, KERAS, LIBTORCH)}
