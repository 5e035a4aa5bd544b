"""The distributed model: a transformers class whose blocks run in the swarm."""
