"""Memory planning: `arena.py` places a program's temporaries, and `plan.py` lays out all the entries of a build."""
