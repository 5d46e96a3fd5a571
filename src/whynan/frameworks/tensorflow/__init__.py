"""TensorFlow: sessions, functions and eager execution."""
