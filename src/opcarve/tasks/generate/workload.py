"""What `bench` times a language model on."""

from opcarve.reference.raw_samples import RawSamples, as_texts
from opcarve.tasks.benchmark import Workload
from opcarve.tasks.generate.peers import NEW_TOKENS
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.texts import LONG_SENTENCE
from opcarve.tasks.shared.word_errors import word_error_rate


def workload(checkpoint: Checkpoint, samples: RawSamples) -> Workload:
    """Return the user's prompts, or else one sentence. The work is the tokens after the first of each reply."""
    prompts = list(as_texts(samples).values()) or [LONG_SENTENCE]
    return Workload(
        inputs=prompts,
        amount=len(prompts) * (NEW_TOKENS - 1),
        unit="tokens",
        difference_name="the word error rate",
        difference=word_error_rate,
    )
