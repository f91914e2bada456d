"""Capture turns any form of MODEL into exported programs whose calls keep their source lines.

Imports point down this list:

- `partition`, `fingerprint`: a run of calls as a program of its own, and cache keys of calls and models.
- `pipeline`: the way in. It takes a `request.ModelRequest`, and returns the records in `model`.
- `sources/`: where a model comes from: a factory, a `.pt2` file, Hugging Face, or a GPU.
- `export/`: `torch.export` with dynamic sizes, the help that it needs, and the sizes at which its program is wrong.
- `request`, `model`: the records that go in and come out.
- `state/`: what a module keeps in Python objects between calls, which `torch.export` would freeze.
- `graph/`: tools that read an exported program: its calls, its signature, and the values that flow through it.
- `eager/`: a module with its example inputs before export, and how to resize, run and blame it.
- `sizes`, `sites`: the syntax of `--shape` and `--dynamic`, and the source line behind a stack trace.

`request`, `sizes`, `sites`, `sources.hub`, `sources.archive` and `sources.saved_graph` import without torch.
"""
