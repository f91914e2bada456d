"""Small modules that every layer may use.

    records/                 the results that commands return and print as JSON, and the manifest
    task_registry            the list of tasks
    paths, files             users' paths; atomic writes and locks
    media_files              the pictures and the recordings in a folder
    cache, folder_cache      the cache on disk, of JSON values and of folders; `array_cache` keeps arrays there
    scratch                  moves large tensors out of memory, into a temporary file
    memory_limit             the most memory that the machine or its container gives
    progress                 how far a long stage has come
    cpython                  avoids the interpreter's costs of deep stacks and of full garbage collections
    worker                   jobs in a child process, with a time limit
    compare                  the tolerance by which results are compared with eager PyTorch's
    extras, byte_sizes       optional dependencies; sizes such as `80MB`
    torch_private/           the only user of torch's private API

Wheels carry unchanged copies of a few of these, which `shipping/wheel.py` lists. Those import opcarve relatively.
"""
