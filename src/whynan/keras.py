"""For Keras: `model.fit(x, y, callbacks=[whynan.keras.Callback()])`. Importing this module imports Keras."""

from whynan.frameworks.keras.callback import Callback

__all__ = ["Callback"]
