"""This package is the command line. A command parses its options, calls the API, and hands the result to `render`.

A module that defines `command` is the subcommand of its name, and that function's docstring is its help. It imports
the API only when it runs, so that `--help` loads neither torch nor NumPy. `app` assembles the commands, `common` has
the options that they share, and `exiting` turns any failure into one message and an exit code.
"""
