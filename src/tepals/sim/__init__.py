"""Simulates a large swarm in virtual time, with the real placement and routing code."""
