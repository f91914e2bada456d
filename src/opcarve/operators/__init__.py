"""The operator layer finds which kernel serves each call of a model, on every target and in every runtime.

Imports point down this table.

| Part | Job | Commands |
|---|---|---|
| `checking/` | tries a model on the targets' real tools, and names every gap | `check` |
| `execution/` | partitions a model among handlers, and runs the partitions | `run`, `compile` |
| `handlers/` | holds one handler for each target, and the registry that orders them | all |
| `catalog/` | reads the dispatcher, and what each target declares that it supports | `census`, `ops`, `explain` |
| `oplists/` | reads, writes and compares the operator lists of selective builds | `select`, `diff` |
| `vendors/` | wraps each vendor's exporter, runtime or generator once | |
| `plan.py` | defines a handler, the registry and the plan | |
| `probe.py` | defines the optional methods that a handler offers to `check` | |
"""
