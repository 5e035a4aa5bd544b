"""`python -m tepals.cli.run_server` is `tepals serve`, under the name that Petals gave it."""

import sys

from tepals.cli.main import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
