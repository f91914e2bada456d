"""This package does the work of every command, and returns it as records. Nothing here prints.

A module with a command's name holds the public function of that name. `check` and `run` keep the part that needs torch
in `check_model` and `run_model`, so that a cached check, or a run of a build, never imports it. The others are:

- `compile` and `backend`, which run a model through ordered handlers, directly or under `torch.compile`;
- `run_corpus` and `corpus/`, which run a build's task over every row of a file, here or on Ray;
- `build_options`, which holds the options that `build --like` takes from an earlier build;
- `cached_builds`, which makes and keeps the builds of the `hf:` models that `serve` is given;
- `build_resources`, which refuses a build that has too little memory or disk;
- `record_metrics` and `recordings`, which measure what is compiled inside a block;
- `saved_metrics` and `budgets`, which store the result of `metrics`, compare two, and enforce limits;
- `destinations`, which refuses a path that cannot be written before the work begins.
"""
