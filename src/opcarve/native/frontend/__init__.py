"""The frontend turns a captured model into programs in the IR.

One graph:

| File                   | Job                                                                              |
|------------------------|----------------------------------------------------------------------------------|
| lower.py               | lowers one graph, and binds its inputs, outputs and state. Start here            |
| decompose.py           | functionalises the graph, and decomposes the operators that have no lowering     |
| repeats.py, stubs.py   | find the blocks that repeat, and decompose only the first of them                |
| interpret.py           | walks the decomposed graph, folding constants and calling the lowerings          |
| operands.py            | converts the interpreter's values to what lowerings take                         |
| control_flow.py        | lowers `cond` and `while_loop` to jumps                                          |
| row_scan.py            | the operator that takes rows in order through a recurrence, and its loop         |
| sizes.py               | translates torch's symbolic sizes and numbers                                    |
| state.py, draws.py     | the tensors that persist between runs, and the random number generator           |
| learned.py             | finds the stored tensors that training changes                                   |
| constant_uses.py       | records which nodes read which constants, for calibration and verification       |
| quantization_points.py | records where activations are quantised, for verification                        |
| signature.py           | describes how an entry is called, for the manifest                               |

Dynamic sizes, where one export may not serve the whole range:

| File                   | Job                                                                              |
|------------------------|----------------------------------------------------------------------------------|
| variants.py            | lowers every entry of a build, with all its variants. The compiler calls this    |
| cache.py               | keeps a model's decompositions and variants from one lowering of it to the next  |
| coverage.py            | exports the model again until its range is served, and lists the holes           |
| axes.py, points.py     | an entry's dynamic axes, and the sizes at which coverage is tested               |
| domain.py, guards.py   | the sizes at which one export is right, read from torch's guards                 |
| results.py             | what the variants of an entry must agree on                                      |
| holes.py               | refuses a range that has holes                                                   |
| served_ranges.py       | suggests `--dynamic` ranges that have none                                       |
"""
