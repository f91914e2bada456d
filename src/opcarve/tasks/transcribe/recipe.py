"""Which models can transcribe, and of which kind one is."""

from opcarve.tasks.recipe import Fit, Recipe, Request
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.transcribe import ctc, whisper


def _is_whisper(checkpoint: Checkpoint) -> bool:
    """Return whether the model decodes as Whisper does. Other encoder-decoders have other features and prompts."""
    if not checkpoint.was_saved_as(whisper.LOADER):
        return False
    return hasattr(checkpoint.classes_for(whisper.LOADER)[0], "detect_language")


def fit(checkpoint: Checkpoint) -> Fit:
    """Return how well the model suits the task."""
    return Fit.FINE_TUNED if checkpoint.was_saved_as(ctc.LOADER) or _is_whisper(checkpoint) else Fit.NONE


def prepare(request: Request) -> Recipe:
    """Return the recipe for the model's kind."""
    return whisper.prepare(request) if _is_whisper(request.checkpoint) else ctc.prepare(request)
