"""Reports what the program does with each computation's results to the session's events."""
