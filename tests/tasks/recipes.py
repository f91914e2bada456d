"""What a build would compile and be verified on, without compiling it."""

import json

import torch

from opcarve.tasks.building import recipe_for_task
from opcarve.tasks.recipe import Request
from opcarve.tasks.shared.checkpoint import Checkpoint


def recipe_of(model, task, *, max_length=None, ignore=()):
    request = Request(checkpoint=Checkpoint(model, ignore), samples={}, max_length=max_length, precision="float32")
    return recipe_for_task(task, request)[1]


def first_difference(recipe, network):
    """What would refuse a float32 build, or None."""
    with torch.no_grad():
        found = (f"{result.label}: {result.difference}" for result in recipe.compare(network) if result.difference)
        return next(found, None)


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
