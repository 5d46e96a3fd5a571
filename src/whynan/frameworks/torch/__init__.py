"""PyTorch: a function mode records each step, and a dispatch mode sees its ops when it is replayed."""
