"""Linear algebra on small matrices. `elimination` holds the driver for LU, Cholesky, QR and substitution."""
