"""A volunteer: serves one span to many sessions."""
