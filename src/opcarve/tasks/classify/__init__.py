"""`--task classify`: texts, pairs of texts or pictures to the model's labels.

recipe.py            tells the two kinds of model apart
text.py              the recipe for texts, with its text_references.py and last_eos.py
ranking.py           a reranker's template, and the verification of `rank`
pictures.py          the recipe for pictures, with its preprocessing.py
scores.py            labels, activations, and comparing answers
"""
