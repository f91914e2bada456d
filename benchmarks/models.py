"""These are the benchmark models, in float32 at batch 1. Those from the hub have real weights, the others seeded."""

import timm_models
import torch
from torch import nn


def mlp():
    torch.manual_seed(0)
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers).eval(), (torch.randn(1, 784),)


def mobilenetv2():
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000))
    timm_models.with_real_statistics(model, torch.randn(4, 3, 224, 224))
    return model, (), {"pixel_values": torch.randn(1, 3, 224, 224)}


def lstm():
    torch.manual_seed(0)
    return nn.LSTM(256, 256, num_layers=2, bidirectional=True, batch_first=True).eval(), (torch.randn(1, 100, 256),)


def vocoder():
    """Return a model that makes a second of speech from 86 frames. Each stage upsamples, and halves the channels."""
    torch.manual_seed(0)
    layers = []
    for channels, stride in ((256, 8), (128, 8), (64, 4)):
        upsample = nn.ConvTranspose1d(channels, channels // 2, 2 * stride, stride, stride // 2)
        dilated = nn.Conv1d(channels // 2, channels // 2, 3, padding=3, dilation=3)
        layers += [upsample, nn.LeakyReLU(0.1), dilated, nn.LeakyReLU(0.1)]
    return nn.Sequential(*layers).eval(), (torch.randn(1, 256, 86),)


MODELS = {
    "mlp": (f"{__file__}:mlp", []),
    "minilm": ("hf:sentence-transformers/all-MiniLM-L6-v2", ["input_ids=1x128"]),
    "resnet50": ("hf:microsoft/resnet-50", []),
    "mobilenetv2": (f"{__file__}:mobilenetv2", []),
    "distilgpt2": ("hf:distilbert/distilgpt2", ["input_ids=1x64"]),
    "dinov2": ("hf:facebook/dinov2-small", ["pixel_values=1x3x224x224"]),
    "whisper": ("hf:openai/whisper-tiny", []),
    "smollm2": ("hf:HuggingFaceTB/SmolLM2-135M-Instruct", ["input_ids=1x64"]),
    "t5": ("hf:google-t5/t5-small", ["input_ids=1x64"]),
    "wav2vec2": ("hf:facebook/wav2vec2-base-960h", []),
    "lstm": (f"{__file__}:lstm", []),
    "vocoder": (f"{__file__}:vocoder", []),
}
"""Each name maps to a MODEL and its `--shape` values."""

TIMED = MODELS | {name: (f"{timm_models.__file__}:{function}", []) for name, function in timm_models.TUNED.items()}
"""The mean latency is taken over these seventeen."""

UNTUNED = {name: (f"{timm_models.__file__}:{name}", []) for name in timm_models.UNTUNED}

EXTRA_CASES = {
    "minilm-batch8": (MODELS["minilm"][0], ["input_ids=8x128"]),
    "minilm-17tokens": (MODELS["minilm"][0], ["input_ids=1x17"]),
    "resnet50-batch4": (MODELS["resnet50"][0], ["pixel_values=4x3x224x224"]),
    "vit": ("hf:google/vit-base-patch16-224", []),
}
"""These other shapes and sizes are in no mean."""

CASES = TIMED | UNTUNED | EXTRA_CASES
