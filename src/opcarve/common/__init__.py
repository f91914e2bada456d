"""Small modules that every layer may use: result records, files, the cache, and torch's private API."""
