"""The intermediate representation (IR): what a model computes, as buffers and the steps that fill them.

What a program is made of, from the top down:

| File                    | Holds                                                                           |
|-------------------------|---------------------------------------------------------------------------------|
| program.py              | programs and their steps: loops, driver calls, jumps and labels. Start here     |
| steps/, quantization.py | typed steps, such as `MatMul` and `Quantize`, which say what but not how        |
| weights.py              | weights, and what a weight format must provide                                  |
| lineage.py              | which known tensors are learned, so that their values stay out of the code      |
| schedule.py             | how a step's loops run: their order, vectors and threads                        |
| buffers.py, dtypes.py   | tensors, loads from them, and their element types                               |
| values.py, lookups.py   | one element as an expression; indices that come from data                       |
| index.py, offsets.py    | sizes and indices as integer polynomials; row-major offsets and strides         |
| formulas.py             | sizes that go through floating point, and evaluating sizes while building       |
| terms.py                | the interned expression trees that values and indices both are                  |
| origins.py              | the call of the model that a step comes from                                    |

Helpers for lowerings and drivers, which add steps to the program that is being built:

| File                    | Adds                                                                            |
|-------------------------|---------------------------------------------------------------------------------|
| building.py             | loops and typed steps: `compute`, `update` and `result_of`                      |
| views.py, reductions.py | reshapes, permutations and padding; sums, means and variances over axes         |
| constants.py, pairs.py  | known tensors; complex tensors as pairs of real ones                            |
| data_sizes.py           | sizes that depend on the data, and checks at run time                           |

Reading a program:

| File                    | Job                                                                             |
|-------------------------|---------------------------------------------------------------------------------|
| text.py, check.py       | print it; check what must hold of it after every pass                           |
| unfold.py, lanes.py     | look through a tensor's definition; tell how a value behaves along a loop       |
"""
