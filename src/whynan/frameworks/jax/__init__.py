"""JAX, and what is built on it: Optax, Flax, and Keras on its JAX back end."""
