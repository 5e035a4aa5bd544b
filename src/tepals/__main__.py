"""`python -m tepals` is `tepals`."""

from tepals.cli.main import main

main()
