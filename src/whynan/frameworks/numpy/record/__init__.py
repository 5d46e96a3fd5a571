"""Reads what an expression computed from the program's frame, when NumPy reports an error in it."""
