"""The old name of `weight_notes`."""

from whynan.frameworks.torch.detect.weight_notes import annotate as annotate
