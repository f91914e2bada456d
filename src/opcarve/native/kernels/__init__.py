"""Tuned templates. Each file describes one call of a driver in csrc, and computes in float32."""
