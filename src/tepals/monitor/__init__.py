"""Watches a swarm, and shows whether each model can be served."""
