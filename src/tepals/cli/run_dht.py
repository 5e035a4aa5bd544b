"""`python -m tepals.cli.run_dht` is `tepals bootstrap`, under the name that Petals gave it."""

import sys

from tepals.cli.main import main

if __name__ == "__main__":
    main(["bootstrap", *sys.argv[1:]])
