"""This package finds and loads a model, wherever it comes from.

`resolve` tells the forms of MODEL apart. `factory` runs the user's Python, and `demo` is the built-in model.
`huggingface` loads a transformers model, whose files `hub` fetches and whose inputs `huggingface_examples` makes;
`model_paths` remembers where it was. `archive` and `saved_graph` read a `.pt2` file without torch. `program_examples`
finds a program's inputs, and `saved_buffers` the state that a file's programs share. `devices` copies to the CPU.
"""
