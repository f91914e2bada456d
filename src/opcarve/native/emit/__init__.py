"""Prints scheduled programs as C11 and writes the files of a build. It decides nothing: that is done by then.

| File                 | Writes                                                                          |
|----------------------|---------------------------------------------------------------------------------|
| `build.py`           | the whole folder; it is the stage `emit`, and returns the `GeneratedSources`    |
| `primitives.py`      | one operation as an expression                                                  |
| `body.py`            | the statements of one function                                                  |
| `kernels.py`         | the functions of one kernel                                                     |
| `tables.py`          | the list of distinct kernels, and the steps that call them                      |
| `entry_functions.py` | the functions that tell the runtime an entry's sizes and variant                |
| `kernels_file.py`    | NAME_kernels.c, from the three above                                            |
| `interface.py`       | the C API, the runner, the JavaScript and the CMake project, from `templates/`  |
| `weights_file.py`    | NAME.weights                                                                    |
| `identity.py`        | the digest that ties the weights to the code that reads them                    |
| `manifest.py`        | manifest.json                                                                   |

`sources.py` renders templates and gathers the headers that ship. `footprint.py` adds up a context's memory, `text.py`
makes names safe in C, and `names.py` refuses those that cannot be.
"""
