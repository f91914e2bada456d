"""Hold a compiled library against eager PyTorch."""
