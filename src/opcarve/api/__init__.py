"""One file a command: the work itself, returning records."""
