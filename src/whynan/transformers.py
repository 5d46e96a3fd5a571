"""For Transformers: `Trainer(callbacks=[whynan.transformers.Callback()])`. Importing this imports Transformers."""

from whynan.frameworks.trainers.transformers import Callback

__all__ = ["Callback"]
