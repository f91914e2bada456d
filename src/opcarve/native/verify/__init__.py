"""Compares a compiled library with eager PyTorch. Start at `verifier.py`, which is the stage `verify`.

| File                | Job                                                                                   |
|---------------------|---------------------------------------------------------------------------------------|
| `cases.py`          | makes the test cases: samples, and eager's results for them                           |
| `machines.py`       | finds how the build can run here, and compiles a host build where it cannot           |
| `replay.py`         | runs samples through a build that this process cannot load                            |
| `quantised.py`      | checks a quantised build's kernels against the reference of `rounded.py`, which       |
|                     | follows the build through `activations.py` and `attention.py`                         |
| `random_numbers.py` | gives eager the random numbers that the build draws                                   |
| `observing.py`      | reads a build's buffers between its steps                                             |
| `divergence.py`     | finds the first wrong kernel after a failure, and `remedies.py` says what to do       |
| `stored_calls.py`   | makes the calls that a build keeps for `opcarve verify`                               |
"""
