"""`--task transcribe`: speech to text, by Whisper or by a CTC model."""

from opcarve.tasks.recipe import Recipe, Request
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.transcribe import ctc, whisper


def _decodes_as_whisper(checkpoint: Checkpoint) -> bool:
    """Other encoder-decoders of speech have other features and prompts."""
    classes = checkpoint.classes_for("AutoModelForSpeechSeq2Seq")
    return checkpoint.was_saved_as("AutoModelForSpeechSeq2Seq") and hasattr(classes[0], "detect_language")


def suits(checkpoint: Checkpoint) -> bool:
    return checkpoint.was_saved_as("AutoModelForCTC") or _decodes_as_whisper(checkpoint)


def prepare(request: Request) -> Recipe:
    return whisper.prepare(request) if _decodes_as_whisper(request.checkpoint) else ctc.prepare(request)
