"""Measures opcarve beside other runtimes. What a measured process imports from here must not import torch."""
