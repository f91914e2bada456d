"""One file a vendor: its exporter, loader or generator, wrapped once. Each imports its vendor as it is imported."""
