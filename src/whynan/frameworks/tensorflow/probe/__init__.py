"""TensorFlow's part of `whynan probe`."""
