"""The compiler, which turns captured entries into a verified C library. Start at `compiler.py`: it lists the stages.

| Stage                     | Where                                                                            |
|---------------------------|----------------------------------------------------------------------------------|
| lower                     | `frontend/` and `lowering/` make the programs of `ir/`; `support.py` names gaps  |
| recognise, schedule       | `passes/`, whose order is in `passes/pipeline.py`; `kernels/` holds the drivers  |
| choose formats, calibrate | `precision/`, starting at `precision/formats.py`                                 |
| plan memory               | `memory/`                                                                        |
| emit                      | `emit/`, with the shared C of `csrc/`                                            |
| compile                   | `library.py` and `toolchain/`; `costs.py` measures the result                    |
| verify                    | `verify/`                                                                        |
| install                   | `results.py` and `toolchain/install.py`                                          |

`settings.py`, `arithmetic.py` and `extension.py` hold what a caller asks for, and `limits.py` refuses a build that
cannot meet it. For `--like`, `earlier_build.py` reads the earlier build, and `like.py` refuses a model that does not
fit its library. `partitions.py` runs the same stages for `run` and `compile`.
"""
