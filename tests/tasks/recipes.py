"""What a build would compile and be verified on, without compiling it."""

import json
from contextlib import contextmanager

import pytest
import torch

from opcarve.errors import InputError
from opcarve.tasks.building import recipe_for_task
from opcarve.tasks.recipe import Request
from opcarve.tasks.shared.checkpoint import Checkpoint


def recipe_of(model, task, *, max_length=None, ignore=()):
    """Return the recipe of a float32 build without samples."""
    request = Request(checkpoint=Checkpoint(model, ignore), samples={}, max_length=max_length, precision="float32")
    return recipe_for_task(task, request)[1]


def first_difference(recipe, network):
    """Return what would refuse a float32 build, or None."""
    with torch.no_grad():
        differences = (
            f"{result.label}: {result.difference}" for result in recipe.compare(network) if result.difference
        )
        return next(differences, None)


def edit_json(path, **changes):
    """Set keys in a JSON file, which need not exist."""
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


@contextmanager
def refused(*names):
    """Expect a refusal that offers `--ignore` for exactly these settings."""
    with pytest.raises(InputError) as raised:
        yield
    assert sorted(str(raised.value).split(" --ignore ")[1:]) == sorted(names)
