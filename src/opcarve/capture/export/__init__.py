"""This package runs `torch.export` on a module, and finds the sizes at which the program does not hold.

`tracing` is the way in, and `example_sizes` fits the example inputs to `--shape` and `--dynamic` first. `tracing_mode`
helps export past the calls that it cannot trace, with `symbolic_calls` and `known_values`. `diagnosis` words a failure.
`size_one` finds the dynamic axes at whose length of 1 the program is wrong, and `other_sizes` exports again for them.
"""
