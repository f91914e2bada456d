"""`--task classify`: texts, pairs of texts or pictures to the model's labels."""

from opcarve.errors import InputError
from opcarve.tasks.classify import pictures, text
from opcarve.tasks.recipe import Recipe, Request
from opcarve.tasks.shared.checkpoint import Checkpoint

_OF_TEXT, _OF_PICTURES = text.LOADER, "AutoModelForImageClassification"


def suits(checkpoint: Checkpoint) -> bool:
    return checkpoint.was_saved_as(_OF_TEXT, _OF_PICTURES)


def takes_pictures(checkpoint: Checkpoint) -> bool:
    return not checkpoint.was_saved_as(_OF_TEXT)


def prepare(request: Request) -> Recipe:
    if not takes_pictures(request.checkpoint):
        return text.prepare(request)
    if request.max_length is not None:
        raise InputError("--max-length counts tokens, and this model takes pictures; leave it out")
    return pictures.prepare(request)
