"""The operator layer: which kernel serves each call of a model, on every target and in every runtime."""
