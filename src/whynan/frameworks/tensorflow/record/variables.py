"""What whynan knows about each of the program's variables."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from whynan.frameworks.keras import compat as keras_compat
from whynan.frameworks.tensorflow import compat, kernels
from whynan.frameworks.tensorflow.compat import Tensor
from whynan.frameworks.tensorflow.record.sites import OpSite
from whynan.model.finding import Finding
from whynan.model.trace import Role, Source


@dataclass(eq=False)
class Variable:
    read: Callable[[], Any]
    write: Callable[[Any], None]
    dtype: Any
    name: str | None = None
    role: Role = "buffer"
    # As of its last write, or None if that is not known. TensorFlow copies on write, so holding it is a snapshot.
    # A function stands for a value that is not held, and can be computed again: see `kernels.known`.
    value: Any = None
    set_at: OpSite | None = None
    origin: Finding | None = None  # why it holds non-finite values
    is_average: bool | None = None  # None until it matters
    number: int = field(default_factory=itertools.count().__next__)  # to know it again without keeping it
    _measured: tuple[int | None, float] = (None, 0.0)  # the identity of an eager value, and its norm

    @functools.cached_property
    def floating(self) -> bool:
        return self.dtype.is_floating

    def norm(self) -> float:
        """The norm of an eager variable. Each value is measured once, however often it is asked for."""
        key = compat.identity(value := self.current())
        if self._measured[0] != key:
            self._measured = key, kernels.norm(value)
        return self._measured[1]

    def current(self) -> Any:
        if self.value is None:
            self.value = self.read()
        return self.read() if callable(self.value) else self.value

    def peek(self) -> Any:
        """What stands for the value from now on. None if it is not initialized, or cannot be read."""
        try:
            return self.current() if self.value is None else self.value
        except (tf.errors.OpError, ValueError):
            return None

    def restore(self, value: Any) -> None:
        self.write(value)
        self.value = value

    def source(self) -> Source:
        return Source(self.role, self.name, location=self.set_at and self.set_at.location, origin=self.origin)

    def spoiled_since(self, before: Any) -> bool:
        """Whether an element that was finite is no longer. One that never was may be unused, or a mask."""
        if not self.floating or kernels.is_finite(self.current()):
            return False
        now = kernels.as_array(self.current())
        if kernels.known(before) is None or kernels.as_array(before).shape != now.shape:
            return True
        with np.errstate(all="ignore"):
            return bool((~np.isfinite(now) & np.isfinite(kernels.as_array(before))).any())


class EagerVariables:
    """A record for each resource handle, which goes when the handle does."""

    def __init__(self) -> None:
        self._records: dict[int, Variable] = {}
        self.introduced: set[bytes] = set()  # the functions whose variables have their names and roles

    def of(self, owner: Any) -> Variable | None:
        """For a TensorFlow or Keras variable."""
        handle = compat.own_handle(owner) if hasattr(owner, "trainable") else None
        return self.behind(handle, owner.dtype) if isinstance(handle, compat.EagerTensor) else None

    def learning_rate(self, optimizer: Any) -> float | None:
        """That of a Keras optimizer without a schedule."""
        variable = self.of(keras_compat.learning_rate(optimizer))
        return None if variable is None else float(compat.view(variable.current()))

    def behind(self, handle: Tensor, dtype: Any = None) -> Variable | None:
        """The record for a handle, which is made if it is new. None for a resource that is no numeric variable."""
        key = id(handle)
        if key in self._records:
            return self._records[key]
        dtype = tf.as_dtype(dtype or compat.variable_dtype(handle) or tf.variant)
        if not (dtype.is_numeric or dtype.is_bool):
            return None
        reference = weakref.ref(handle, lambda _: self._records.pop(key, None))
        self._records[key] = Variable(
            lambda: kernels.read(reference(), dtype.as_datatype_enum),
            lambda value: None if (live := reference()) is None else kernels.assign(live, value),
            dtype,
        )
        return self._records[key]
