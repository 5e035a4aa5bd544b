"""The ways to run a span's blocks. `select.py` has the table that chooses among them."""
