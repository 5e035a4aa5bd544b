"""Inference sessions: sending steps through a route of servers, and recovering when one is lost."""
