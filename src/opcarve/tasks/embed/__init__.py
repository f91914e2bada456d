"""`--task embed`: texts to embeddings, as sentence-transformers computes them.

recipe.py    the entry, and its comparison with sentence-transformers
stages.py    reads the stages that modules.json lists
pooling.py   from a vector for each token to one for the text
"""
