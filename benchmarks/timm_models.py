"""These are architectures from timm, with seeded weights. `timm_models.py:NAME` is a MODEL."""

import sys
import types
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn

PACKAGES = Path(sys.prefix, "timm")
"""The Makefile installs timm and torchvision apart, since transformers would import them wherever it finds them."""
TUNED = {
    "efficientnet-b0": "efficientnet_b0",
    "mobilenetv3": "mobilenetv3_large_100",
    "densenet121": "densenet121",
    "convnext": "convnext_tiny",
    "swin": "swin_tiny_patch4_window7_224",
}
UNTUNED = (
    "regnety_008", "resnext26ts", "ghostnet_100", "inception_v3", "repvgg_a0",
    "mobilevit_xs", "poolformer_s12", "levit_128s", "mixer_s32_224", "pvt_v2_b0",
)  # fmt: skip
"""Keep these out of profiles, since they show whether tuning carries to other models."""


@cache
def timm():
    """Import timm from its own folder, and return it."""
    sys.path.append(str(PACKAGES))
    # PyPI's torchvision registers shapes for operators that do not load beside a CPU build of torch. timm calls none.
    sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")
    import timm as library

    return library


def with_real_statistics(model, batch):
    """Give the batch norms the statistics of one batch. Without them, the output shrinks until it underflows."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(batch)
    return model.eval()


def _seeded(name):
    """Return the architecture with seeded weights, and its example inputs."""
    torch.manual_seed(0)
    model = timm().create_model(name)
    shape = model.pretrained_cfg["input_size"]
    return with_real_statistics(model, torch.randn(4, *shape)), (torch.randn(1, *shape),)


# A MODEL names a function of this module, so each architecture gets one.
globals().update({name: partial(_seeded, name) for name in (*TUNED.values(), *UNTUNED)})
