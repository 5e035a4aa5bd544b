"""A large swarm in virtual time, placed and routed by core's own code."""
