"""The recipe of the toy task, whose reference is transformers' tokenizer and the model's table of embeddings."""

import numpy as np
import torch

from opcarve.capture.eager.model import EagerModel
from opcarve.reference.raw_samples import as_texts
from opcarve.runtime.tasks.text import TOKENIZER_FILE
from opcarve.tasks.recipe import Fit, Recipe
from opcarve.tasks.shared.measures import LABEL_AGREEMENT, label_agreement
from opcarve.tasks.shared.text_encoder import compare_values
from opcarve.tasks.shared.texts import LABELLED_TEXTS

MAX_TOKENS = 512


class Weight(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, tokens):
        return self.table(tokens).sum(0).norm()


def fit(checkpoint):
    return Fit.DECLARED if checkpoint.has_file("weigh.json") else Fit.NONE


def prepare(request):
    checkpoint = request.checkpoint
    module = Weight(checkpoint.load_model().get_input_embeddings()).eval()

    def compare(network):
        for label, text in (LABELLED_TEXTS | as_texts(request.samples)).items():
            actual = np.array([network.weigh(text)])
            expected = module(torch.tensor(checkpoint.tokenizer(text)["input_ids"]))[None].numpy()
            yield compare_values(label, actual, expected, label_agreement(actual, expected))

    return Recipe(
        entries={"weight": EagerModel(module, (torch.arange(5),), {})},
        dynamic={"weight.tokens:0": (1, MAX_TOKENS)},
        settings=checkpoint.read_json("weigh.json"),
        files={TOKENIZER_FILE: checkpoint.tokenizer_file()},
        reference="the model's own table",
        compare=compare,
        measure=LABEL_AGREEMENT,
    )
