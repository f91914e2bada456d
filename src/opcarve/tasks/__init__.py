"""`--task`: from a Hugging Face model's files to a build that takes text, pictures or audio.

    building.py       chooses the task, asks it for its recipe, and captures the recipe's entries
    extension.py      hands the compiler the task's files, its C and its verification
    verification.py   compares the finished folder with the task's reference
    recipe.py, benchmark.py, npm.py   the records that a task fills in for `build`, `bench` and `package`
    parts.py          imports a registered task's modules
    shared/           what several tasks need: a model's files, text encoders, the KV cache

Every other folder is one task of the registry, `common/task_registry.py`, and no task imports another. Its parts are:

    recipe.py         `fit` and `prepare`: which models it takes, what to compile, and what to compare with
    workload.py       what `bench` times it on
    peers.py          the libraries that `bench` times it beside
    npm.py, js/       its JavaScript, if it has any
    c/                its functions in the C API, if it has any

The class that runs a task's builds is in `runtime/tasks/`.
"""
