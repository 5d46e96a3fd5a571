"""Follows a non-finite value back through the user's own statements, in NumPy, pandas or any other library.

`observer` watches statements as they run, and `trail` walks back through what it saw. Neither runs anything itself,
so they serve for any code that is run under them. `fetching` puts them to work on one record of a failed step.
The program's set-up is never run a second time, since there is no telling what it would overwrite.
"""
