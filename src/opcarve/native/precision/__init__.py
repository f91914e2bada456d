"""Narrow weights: how much each one matters to the model, and which format each should get."""
