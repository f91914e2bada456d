"""Attention.

`scaled_dot_product` is the driver of a model's own attention. Many queries are in attention_rows.h, a single one in
attention_single.h, and the bfloat16 form of both in attention_bfloat16.h. `cached` is the driver of attention over a
paged KV cache, in cached_attention.h and cached_tiles.h.
"""
