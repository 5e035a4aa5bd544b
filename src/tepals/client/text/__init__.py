"""Prompting, sampling, detokenizing and stopping, for `tepals chat` and the gateway."""
