"""The runtime of the toy task."""

import numpy as np

from .base import TaskNetwork
from .text import checked_text, load_tokenizer


class Scales(TaskNetwork):
    task = "weigh"

    def set_up(self):
        self._tokenizer = load_tokenizer(self)

    @classmethod
    def required_packages(cls, settings):
        return ["tokenizers"]

    def weigh(self, text):
        tokens = self._tokenizer.encode(checked_text(text, "the text")).ids
        return float(self.entries["weight"](np.array(tokens)))

    def run_from_flags(self, listener, *, text, tare=0.0):
        return [{"weight": self.weigh(item) - tare, "unit": self.settings["unit"]} for item in text]
