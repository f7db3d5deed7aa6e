"""`python -m graphweld`, the same as the `graphweld` command."""

from graphweld.cli.main import main

main()
