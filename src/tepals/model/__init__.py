"""Tensors: checkpoints, spans, caches and kernels. Nothing here knows about peers."""
