"""For Lightning: `Trainer(callbacks=[whynan.lightning.Callback()])`. Importing this module imports Lightning."""

from whynan.frameworks.trainers.lightning import Callback

__all__ = ["Callback"]
