"""`--task generate`: a prompt or a conversation to its reply, by a decoder or by an encoder-decoder."""

from opcarve.tasks.recipe import Recipe, Request
from opcarve.tasks.shared.checkpoint import Checkpoint


def loader_of(checkpoint: Checkpoint) -> str:
    return "AutoModelForSeq2SeqLM" if checkpoint.config.is_encoder_decoder else "AutoModelForCausalLM"


def suits(checkpoint: Checkpoint) -> bool:
    loader = loader_of(checkpoint)
    if checkpoint.was_saved_as(loader):
        return True
    if not checkpoint.classes_for(loader):
        return False
    if checkpoint.saved_class is not None:  # Such as a model that also sees pictures, whose language model is taken.
        return bool(checkpoint.saved_class.can_generate())
    # transformers has a decoder for BERT and its like too, which their checkpoints seldom are.
    config = checkpoint.config
    is_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return bool(is_decoder) or not checkpoint.classes_for("AutoModelForMaskedLM")


def prepare(request: Request) -> Recipe:
    from opcarve.tasks.generate.recipe import recipe_for  # It imports transformers, which is optional.

    return recipe_for(request, loader_of(request.checkpoint))
