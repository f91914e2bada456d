"""This package finds and loads a model, wherever it comes from.

`resolve` tells the forms of MODEL apart. `factory` runs the user's Python, and `demo` is the built-in model.
`huggingface` loads a transformers model, whose files `hub` fetches; `model_paths` remembers where they were. `archive`
and `saved_graph` read a `.pt2` file without torch, and `saved_buffers` finds the state that its programs share.
`devices` copies a model to the CPU.
"""
