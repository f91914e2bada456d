"""Softmax, LayerNorm and RMSNorm. `rows` holds the three drivers, and row_statistics.h the passes that they share."""
