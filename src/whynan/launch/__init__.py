"""`whynan run`: a supervisor starts the command, and each Python process in it watches itself."""
