"""Which models are classifiers, and whether one takes texts or pictures."""

from opcarve.errors import InputError
from opcarve.tasks.classify import pictures, text
from opcarve.tasks.recipe import Fit, Recipe, Request
from opcarve.tasks.shared.checkpoint import Checkpoint


def fit(checkpoint: Checkpoint) -> Fit:
    """Return how well the model suits the task. It must have been saved with a classifier's head."""
    return Fit.FINE_TUNED if checkpoint.was_saved_as(text.LOADER, pictures.LOADER) else Fit.NONE


def takes_pictures(checkpoint: Checkpoint) -> bool:
    """Return whether a classifier is one of pictures, and not of texts."""
    return not checkpoint.was_saved_as(text.LOADER)


def prepare(request: Request) -> Recipe:
    """Return the recipe for the model's kind of input."""
    if not takes_pictures(request.checkpoint):
        return text.prepare(request)
    if request.max_length is not None:
        raise InputError("--max-length counts tokens, and this model takes pictures; leave it out")
    return pictures.prepare(request)
