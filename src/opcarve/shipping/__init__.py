"""Turns a verified build into something to install: a wheel, or an npm package. Nothing here imports torch.

contents, names          what goes into either package, and the names and versions that each registry takes
wheel                    writes a wheel, with a private copy of the Python runtime
annotations              the type annotations of a wheel's entries
isa_levels, glibc        the CPUs and the C libraries that a wheel's library runs on
npm                      writes an npm package's folder
npm_task, scripts/       the JavaScript of a task
templates/               the files of both kinds of package that name the model
"""
