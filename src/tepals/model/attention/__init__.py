"""Attention over a paged KV cache, for the steps of many sessions at once."""
