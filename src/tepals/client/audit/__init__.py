"""Audits: repeats a server's work elsewhere, to catch one that computes wrongly."""
