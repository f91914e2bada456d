"""This package measures opcarve beside other runtimes, its peers, for `bench` and `report`.

A benchmark goes through these modules in order:

1. `peer` says what the harness needs of a runtime, and `peers/` has one file for each.
2. `reference` computes eager's outputs, and counts the model's FLOPs and bytes.
3. `artifacts` exports or compiles the model for each runtime, in a fork of this process (`forked`).
4. `processes` starts each runtime in a process of its own, which runs the jobs in `measured` on the `inputs`.
5. `rounds` lets those processes take turns, and `results` turns their times into records.
6. `roofline` measures the limits of the `machine`, against which each latency is set.

`kernel_times` times the kernels of one build, and `tasks/` benchmarks whole tasks. A measured process imports
`measured`, `peer`, `peers/`, `inputs` and `user_code`, so these import torch only inside functions.
"""
