"""The server that a volunteer runs: it serves one span of a model's blocks to many sessions."""
