"""What `bench` times a speech model on."""

from opcarve.reference.raw_samples import RawSamples
from opcarve.tasks.benchmark import Workload, needs_samples
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.word_errors import word_error_rate
from opcarve.tasks.transcribe.speech import read_recordings


def workload(checkpoint: Checkpoint, samples: RawSamples) -> Workload:
    """Return the user's recordings as samples at the model's rate, so that decoding their files is not timed."""
    if not samples:
        raise needs_samples("recordings")
    rate = checkpoint.load("AutoFeatureExtractor").sampling_rate
    recordings = list(read_recordings(samples, rate).values())
    return Workload(
        inputs=recordings,
        amount=sum(map(len, recordings)) / rate,
        unit="seconds of audio",
        difference_name="the word error rate",
        difference=word_error_rate,
    )
