"""What `bench` times the toy task on."""

import numpy as np

from opcarve.reference.raw_samples import as_texts
from opcarve.tasks.benchmark import Workload
from opcarve.tasks.shared.texts import TEXTS


def workload(checkpoint, samples):
    texts = list(as_texts(samples).values() or TEXTS)
    return Workload(
        inputs=texts,
        amount=len(texts),
        unit="texts",
        difference_name="the largest difference in weight",
        difference=lambda actual, expected: float(np.abs(np.subtract(actual, expected)).max()),
    )
