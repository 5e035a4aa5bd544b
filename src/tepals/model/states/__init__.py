"""The tensors of a step: their checks, and their bytes on the wire."""
