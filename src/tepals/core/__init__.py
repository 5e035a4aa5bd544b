"""Decisions only: no tensors, no I/O. Time and randomness are arguments."""
