"""Explains the error that ends a program, where a non-finite value was live."""

from __future__ import annotations

import operator
import re
import traceback
import weakref
from dataclasses import replace

import tensorflow as tf

from whynan import source
from whynan.frameworks.tensorflow import compat, kernels
from whynan.frameworks.tensorflow.compat import Tensor
from whynan.frameworks.tensorflow.detect.steps import Steps, is_bad_tensor
from whynan.frameworks.tensorflow.record.recording import Recording
from whynan.frameworks.tensorflow.record.window import Window
from whynan.model.step import Step
from whynan.records.objects import local_variables

_ABOUT_NAN = re.compile(r"\b(nans?|infs?|infinit\w+|finite)\b", re.IGNORECASE)
_NOT_ABOUT_A_VALUE = (OSError, ImportError, NameError, AttributeError, LookupError, TypeError)


class Crashes:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._raised: weakref.WeakKeyDictionary[BaseException, Step] = weakref.WeakKeyDictionary()

    def op_raised(self, error: BaseException, recording: Recording) -> None:
        """Keep the step for as long as the error lives. It is only diagnosed if the program ends on that."""
        if "Received a label value" not in str(error):  # the CPU made no NaN of that, though a replay would
            self._raised[error] = self._describe(error, recording)

    def explain_op(self, error: BaseException | None) -> bool:
        """Report the kept step behind the error or one of its causes. Returns whether there was one."""
        while error is not None:
            for kept, step in self._raised.items():
                if kept is error:
                    self._steps.session.events.death(step)
                    return True
            error = error.__cause__ or error.__context__
        return False

    def explain_end(self, error: BaseException, window: Window) -> None:
        """Report a death if the latest step or result was not finite, or if the code that raised holds such a value."""
        if isinstance(error, _NOT_ABOUT_A_VALUE) or (isinstance(error, SystemExit) and not error.code):
            return
        step = self._steps.live
        if step is None and (held := _held_by(error, window)):
            step = self._describe(error, window.recording_of("exception", held))
        if step is not None:
            self._steps.session.events.death(step)

    def _describe(self, error: BaseException, recording: Recording) -> Step:
        confirm = None if _is_about_nan(error) else operator.attrgetter("fails")
        symptom = f"the program raised {type(error).__name__}"
        return self._steps.describe(symptom, replace(recording, crashed=True), confirm)


def _is_about_nan(error: BaseException) -> bool:
    """Whether a kernel says that it met such a value. Its message also quotes source, so only the last lines count."""
    lines = [line for line in str(error).partition("Original stack trace")[0].splitlines() if line.strip()]
    says_so = any(_ABOUT_NAN.search(line) for line in lines[-4:] if not line.startswith("  "))
    return says_so and isinstance(error, tf.errors.OpError)


def _held_by(error: BaseException, window: Window) -> list[Tensor]:
    """The non-finite tensors that were handed to TensorFlow's check, or else those of the user's frame that raised.

    A frame may also hold masks and raw data. So there only a NaN or a number counts, and only if the step computed it.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if _is_about_nan(error):
        names = {compat.FILTERING_CODE.co_name: "args", "check_numerics": "tensor"}
        handed = [local_variables(f).get(names[f.f_code.co_name]) for f in frames if f.f_code.co_name in names]
        return list(filter(is_bad_tensor, tf.nest.flatten(handed)))
    own = [frame for frame in frames if source.is_user_file(frame.f_code.co_filename)]
    computed = window.computed()
    tensors = (
        item for frame in own[-1:] for item in local_variables(frame).values() if type(item) is compat.EagerTensor
    )
    bad = filter(is_bad_tensor, (tensor for tensor in tensors if compat.identity(tensor) in computed))
    return [tensor for tensor in bad if kernels.has_nan(tensor) or not compat.shape(tensor)]
