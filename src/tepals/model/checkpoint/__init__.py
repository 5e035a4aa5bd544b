"""A model's files: finding, downloading, fingerprinting and loading parts of them."""
