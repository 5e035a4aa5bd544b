"""The protocol's types and the swarm's algorithms. It has no tensors or I/O, and time and randomness are arguments."""
