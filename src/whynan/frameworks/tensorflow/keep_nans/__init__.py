"""TensorFlow's part of `whynan.keep_nans()`."""
