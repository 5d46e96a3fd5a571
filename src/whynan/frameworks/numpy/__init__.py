"""Watching programs that are written in NumPy itself, and the NumPy preprocessing of other frameworks."""
