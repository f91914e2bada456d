"""This package finds and loads a model, wherever it comes from.

`resolve` tells the forms of MODEL apart. `factory` runs the user's Python, and `demo` is the built-in model.
`archive` and `saved_graph` read a `.pt2` file without torch. `program_examples` finds a program's inputs, and
`saved_buffers` the state that a file's programs share. `mapped_files` leaves its weights where they are.
`devices` copies to the CPU.

`pretrained` loads a Hugging Face model, however it was saved. It stands on these:

    repository.py, hub.py   a folder or a repository, and fetching from the hub
    weights/                the checkpoint's weights by name, mapped and decoded one at a time
    adapter.py              merging a PEFT adapter
    model_size.py           how large the model is, before its weights are downloaded
    huggingface.py          the calls to transformers' loaders

`huggingface_capture` readies such a model for capture without a task, with inputs from `huggingface_examples`.
`model_paths` remembers where it was.
"""
