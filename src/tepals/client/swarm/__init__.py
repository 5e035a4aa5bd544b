"""The client's connection to the swarm: which servers exist, which to trust, and routes through them."""
