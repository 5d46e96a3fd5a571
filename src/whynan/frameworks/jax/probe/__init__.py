"""JAX's part of `whynan probe`."""
