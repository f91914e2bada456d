"""Build and verify the benchmark models, and further architectures with seeded weights: `make models`."""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from models import MODELS

import opcarve

FURTHER = {
    "convnext": ("ConvNextForImageClassification", "ConvNextConfig", {}),
    "swin": ("SwinForImageClassification", "SwinConfig", {}),
    "segformer": ("SegformerForSemanticSegmentation", "SegformerConfig", {}),
    "deberta": (
        "DebertaV2Model",
        "DebertaV2Config",
        {"hidden_size": 384, "num_attention_heads": 6, "num_hidden_layers": 4, "intermediate_size": 1536,
         "relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]},
    ),
    "clip": ("CLIPModel", "CLIPConfig", {}),
}  # fmt: skip


def model_and_shapes(name, folder):
    """Return MODEL and its `--shape` options. A further architecture is first saved in the folder."""
    if name in MODELS:
        return MODELS[name]
    architecture, config, settings = FURTHER[name]
    torch.manual_seed(0)
    getattr(transformers, architecture)(getattr(transformers, config)(**settings)).save_pretrained(folder / "saved")
    return folder / "saved", []


def main(names):
    failed = False
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            model, shapes = model_and_shapes(name, Path(folder))
            try:
                result = opcarve.build(model, shapes=shapes, out=Path(folder, "out"))
            except opcarve.OpcarveError as error:
                failed = True
                print(f"{name:12} {error}", flush=True)
                continue
        print(
            f"{name:12} {result.code_bytes:7} bytes of code, largest error {result.verification.max_error:.1e}",
            flush=True,
        )
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [*MODELS, *FURTHER]))
