"""An exported graph to the IR: decomposition, constant folding, sizes and the signature."""
