"""Keras 3. The back end's own adapter records and replays; this package adds what only Keras knows."""
