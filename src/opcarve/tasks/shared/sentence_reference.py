"""Loading a model with sentence-transformers, as the reference of an embedder or a cross-encoder."""

from importlib.util import find_spec
from typing import Any

import torch

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.errors import InputError, cause_of
from opcarve.tasks.shared.checkpoint import CHAT_TEMPLATE, Checkpoint
from opcarve.tasks.shared.text_lengths import Lengths


def require_sentence_transformers() -> None:
    """Refuse the task at once if its reference is not installed."""
    if find_spec("sentence_transformers") is None:
        raise InputError(
            "this task is verified against sentence-transformers, which is not installed; "
            "run pip install 'sentence-transformers>=6'"
        )


def load_reference(checkpoint: Checkpoint, class_name: str, lengths: Lengths) -> Any:
    """Return a `SentenceTransformer` or a `CrossEncoder` in float32, which is to be given one input at a time."""
    with checkpoint.reference_folder() as folder, quiet_transformers():
        try:
            import sentence_transformers

            reference = getattr(sentence_transformers, class_name)(
                folder, device="cpu", local_files_only=True, model_kwargs={"dtype": torch.float32}
            )
        except Exception as error:
            raise InputError(
                f"sentence-transformers cannot load {checkpoint.label} as a {class_name}: {cause_of(error)}; "
                "correct its files, or build without --task"
            ) from error
    if CHAT_TEMPLATE in checkpoint.audit.ignored:
        reference[0].modality_config = {"text": reference[0].modality_config["text"]}
    if reference.tokenizer.pad_token is None:  # It asks for one even where, as here, nothing is padded.
        reference.tokenizer.pad_token = reference.tokenizer.convert_ids_to_tokens(0)
    reference.max_seq_length = lengths.reference_limit(reference.max_seq_length)
    return reference
