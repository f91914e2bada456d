"""`--task`: from a Hugging Face model's files to a build that takes text, pictures or audio.

Each task is a module here, named after it, that follows `recipe.Task`. It says which graphs to compile, what the run
side (`opcarve.runtime.tasks`) must know, and how to compare the finished folder with the task's reference.
"""
