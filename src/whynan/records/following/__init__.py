"""Follows a non-finite value back through the user's own statements, in NumPy, pandas or any other library.

`observer` watches statements as they run, and `trail` walks back through what it saw. Neither runs anything itself.
`fetching` puts them to work on one record of a failed step, and `preparing` on the whole program under `whynan rerun`.
"""
