"""One file a runtime, each with a `PEER`."""
