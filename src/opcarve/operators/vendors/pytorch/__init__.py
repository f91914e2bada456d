"""PyTorch as a runtime to trim: what a model needs of it, and the generator that builds only that."""
