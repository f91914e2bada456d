"""Tries a model on the targets' real tools for `check`: the whole model, then each distinct call, then the fixes.

- `gaps` is the way in, and chooses how a target is asked. `search` narrows a failure down to its calls,
  `state_gaps` gives source lines to one that comes from the model's state, and `fixes` tries `rewrites` on the calls.
- `attempts` sends each attempt to a worker process, in which `prober` runs the tool.
- `unexported` and `runtime_files` check the models that have no exported program.
- `targets`, `settings`, `result_cache` and `table_cache` do not import torch, so a cached answer is quick.
"""
