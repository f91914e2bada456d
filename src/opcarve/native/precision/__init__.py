"""Chooses each weight's format. Start at `formats.py`, which has the first choice and says what may revise it.

| File               | Job                                                                              |
|--------------------|----------------------------------------------------------------------------------|
| `formats.py`       | the stage that chooses formats                                                   |
| `calibration.py`   | the stage that measures the model and revises that choice, using the files below |
| `choices.py`       | records the formats, and restores an earlier build's for `--like`                |
| `sensitivity.py`   | measures how much the outputs suffer from an error in each weight                |
| `allocation.py`    | shares out a budget of bits or bytes                                             |
| `equalisation.py`  | channel equalisation for the block formats                                       |
| `rounding.py`      | the stage that rounds the weights in blocks, with `block_gptq.py`                |
| `graph_runs.py`    | runs the decomposed graph for these measurements                                 |
| `finished_work.py` | keeps their results in the cache                                                 |
| `convolutions.py`  | chooses the convolutions that run in int8, with `histograms.py` and `gptq.py`    |
| `junctions.py`     | finds further tensors that are quicker to keep in int8                           |
| `bfloat16.py`      | chooses the steps that multiply in bfloat16                                      |
| `outputs.py`       | tells logits from other outputs                                                  |
"""
