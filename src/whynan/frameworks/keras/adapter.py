"""Adds what only Keras knows to the adapter of its back end."""

from __future__ import annotations

import keras

from whynan.frameworks import Adapter
from whynan.session import Session


def install(session: Session) -> Adapter:
    adapter = Adapter()
    if keras.config.backend() == "tensorflow":
        from whynan.frameworks.keras import on_tensorflow

        on_tensorflow.install(adapter)
    return adapter
