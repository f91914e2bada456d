"""This package turns the API's records into what users read. Only it and `cli` print.

A module with a command's name prints that command's result in the terminal. The others are:

- `formatting` writes counts, sizes, times and long lists, and `terminal` prints titles and tables;
- `progress` prints the log, and the line that says how far a long stage has come;
- `conversation` reads a user's lines in the terminal, and prints a task's answers to them;
- `corpus` prints the result of `run` over a corpus;
- `document` writes any record as the JSON of `--json`;
- `pages/` writes HTML pages, and `publish` is `opcarve.report`, which gathers a report and writes its page.
"""
