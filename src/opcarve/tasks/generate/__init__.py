"""`--task generate`: a prompt or a conversation to its reply, by a decoder or by an encoder-decoder."""

from opcarve.tasks.checkpoint import Checkpoint
from opcarve.tasks.recipe import Recipe, Request


def suits(checkpoint: Checkpoint) -> bool:
    return checkpoint.was_saved_as(
        "AutoModelForSeq2SeqLM" if checkpoint.config.is_encoder_decoder else "AutoModelForCausalLM"
    )


def prepare(request: Request) -> Recipe:
    from opcarve.tasks.generate.recipe import recipe_for  # It imports transformers, which is optional.

    return recipe_for(request)
