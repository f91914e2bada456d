"""Runs a model through ordered handlers, for `run`, `compile` and the `torch.compile` backend.

1. `revise` makes the copy of the program that is planned.
2. `planner` gives each call a handler and prepares the partitions. `partition` groups the calls, and `aliasing` says
   which must stay out of a compiled partition.
3. `compiled` calls the partitions in order, on inputs that `arguments` and `traced_sizes` have checked.
4. `verification` compares the first result with eager's, and `profile` times a run.

`variants` exports again for sizes at which the first graph does not hold. `dynamo` and `frozen` serve `torch.compile`,
and `packages` loads a delegate package.
"""
