"""PyTorch's part of `whynan probe`."""
