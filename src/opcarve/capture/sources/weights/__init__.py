"""This package reads a Hugging Face checkpoint's weights, one float32 tensor at a time, however they are stored.

`reader` is the way in, and `shards` maps the files. `quantisation` says what a method of quantisation must answer, and
`methods` chooses one by a config: `gptq`, `awq`, `fp8` or `compressed`. `offload` keeps computed weights out of memory.
"""
