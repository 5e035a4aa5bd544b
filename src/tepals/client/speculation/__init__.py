"""Speculative decoding: drafted tokens are sent ahead, so that their outputs are ready when needed."""
