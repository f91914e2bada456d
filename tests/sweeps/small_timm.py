"""Makes one small model from each of timm's families, with seeded weights and without its repeated blocks."""

import re
from functools import cache

import torch
from timm_models import timm
from torch import nn

SIZES = "zepto atto femto pico nano xxs tiny xs mini micro small t s b0 n 050 base".split()  # noqa: SIM905
FAMILIES = 100


def _rank(name):
    words = name.split("_")
    return next((rank for rank, size in enumerate(SIZES) if size in words), len(SIZES))


@cache
def _families():
    """Return each source file's models, the smallest first as far as their names say.

    While there are too few, the files that hold several architectures are split by their models' first word.
    """
    families = {module: sorted(timm().list_models(module=module), key=_rank) for module in timm().list_modules()}
    for module in sorted(families, key=lambda module: -len(families[module])):
        first_word = {name: re.match(r"(tf_)?([a-z]+)", name)[2] for name in families[module]}
        for word in sorted(set(first_word.values()) - {first_word[name] for name in families[module][:1]}):
            if sum(map(bool, families.values())) < FAMILIES:
                families[f"{module}.{word}"] = [name for name in families[module] if first_word[name] == word]
    return {family: models for family, models in families.items() if models}


def names():
    return list(_families())


def _drop_repeats(model):
    """Keep two of any run of blocks that print alike, since the second may shift its windows."""
    for container in list(model.modules()):
        if isinstance(container, nn.Sequential | nn.ModuleList):
            texts = [re.sub(r"drop_prob=[\d.]+", "", repr(block)) for block in container]
            for index in reversed(range(2, len(texts))):
                if texts[index] == texts[index - 2] == texts[index - 1]:
                    del container[index]


def candidates(family):
    """Return functions that each give a model and sets of keyword inputs to try on it."""

    def make(shorten, **options):
        model = timm().create_model(_families()[family][0], num_classes=10, **options)
        if shorten:
            _drop_repeats(model)
        channels, *area = model.pretrained_cfg["input_size"]
        name = model.forward.__code__.co_varnames[1]
        areas = [(options["img_size"],) * 2] if options else [(96, 96), area]
        return model, ({name: torch.randn(1, channels, *size)} for size in areas)

    return [lambda: make(True, img_size=128), lambda: make(True), lambda: make(False)]
