"""Finds the birth that a symptom is owed to, and gives it to the diagnosis as a `Trace`."""
