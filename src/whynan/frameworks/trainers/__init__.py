"""Callbacks for the trainers that are built on PyTorch. Its adapter does the watching."""
