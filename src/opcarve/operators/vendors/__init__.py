"""Each vendor's exporter, loader or generator, wrapped once. A module imports its vendor as it is imported."""
