"""This module lets `python -m opcarve` run the command line."""

from opcarve.cli.app import main

main()
