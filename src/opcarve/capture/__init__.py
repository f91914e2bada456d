"""MODEL to an exported graph with source lines. `archive` and `sites` work without importing torch."""
