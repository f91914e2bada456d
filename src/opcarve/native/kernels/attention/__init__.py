"""Attention.

`scaled_dot_product` is the driver. Prefill is in attention_rows.h, decode in attention_single.h, and the bfloat16 form
of both in attention_bfloat16.h.
"""
