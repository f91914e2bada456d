"""Damage that only a task's own bound can see: the library is true to weights that are not the model's."""

import torch

from opcarve.tasks import verification
from opcarve.tasks.shared.checkpoint import Checkpoint


def plant_damage(monkeypatch, share):
    """Add noise, of this share of their size, to the matrices that are compiled. The reference has none."""
    load_weights = Checkpoint.load_weights
    run_comparisons = verification.run_comparisons
    originals = []

    @torch.no_grad()
    def load_damaged(checkpoint, loader=None):
        loaded = load_weights(checkpoint, loader)
        generator = torch.Generator().manual_seed(0)
        for weight in (weight for weight in loaded.model.parameters() if weight.ndim > 1):
            originals.append((weight, weight.data))
            weight.data = weight + share * weight.std() * torch.randn(weight.shape, generator=generator)
        return loaded

    def compare_with_the_originals(*arguments):
        for weight, original in originals:
            weight.data = original
        return run_comparisons(*arguments)

    monkeypatch.setattr(Checkpoint, "load_weights", load_damaged)
    monkeypatch.setattr(verification, "run_comparisons", compare_with_the_originals)
