"""Damage that only a task's own bound can see: the library is true to weights that are not the model's."""

import torch

from opcarve.tasks.building import PreparedTask
from opcarve.tasks.shared.checkpoint import Checkpoint


def plant_damage(monkeypatch, share):
    """Add noise, of this share of their size, to the matrices that are compiled. The reference has none."""
    load_weights, verify, originals = Checkpoint.load_weights, PreparedTask.verify, []

    @torch.no_grad()
    def load_damaged(checkpoint, loader=None):
        loaded, generator = load_weights(checkpoint, loader), torch.Generator().manual_seed(0)
        for weight in (weight for weight in loaded.model.parameters() if weight.ndim > 1):
            originals.append((weight, weight.data))
            weight.data = weight + share * weight.std() * torch.randn(weight.shape, generator=generator)
        return loaded

    def verify_against_the_originals(task, folder, narrow):
        for weight, original in originals:
            weight.data = original
        return verify(task, folder, narrow)

    monkeypatch.setattr(Checkpoint, "load_weights", load_damaged)
    monkeypatch.setattr(PreparedTask, "verify", verify_against_the_originals)
